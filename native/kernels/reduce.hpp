// The loop of every reduction, for any format and op.
//
// It takes a few vectors from each source in turn, combines them in registers and stores them once.
// Nothing is stored before all its sources are read, which is why a target may be a source. What is
// left at the end goes through the same code in partly filled vectors, so a result does not depend
// on where in the array it lies.
#pragma once

#include <type_traits>

#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"
#include "kernels/ops.hpp"
#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

template <class Format, template <class> class Operation>
class Reducer {
 public:
  // Flattened, so that no copy of a standard library function is left for the linker to share.
  [[gnu::flatten, gnu::noinline]] static void run(const Reduction& job, size_t lanes) {
    if constexpr (std::is_same_v<Rule, Mean<Lane>>) {
      if (job.partial || job.divisor == 1) return Reducer<Format, Sum>::run(job, lanes);
    } else if constexpr (std::is_floating_point_v<Lane>) {
      if (is_copy(job)) return copy(job, lanes);
    }
    size_t at = 0;
    if (lanes >= kVector) at = sweep<1, kVector>(job, job.sources, bulk(job, lanes), lanes);
    if constexpr (kWord > kElement) at = sweep<1, kWord>(job, job.sources, at, lanes);
    sweep<1, kElement>(job, job.sources, at, lanes);
  }

 private:
  using Lane = typename Format::Lane;
  using Rule = Operation<Lane>;

  // The lanes that one step takes.
  static constexpr size_t kVector = kLanes<Lane>;
  static constexpr size_t kWord = 8 / sizeof(Lane);
  static constexpr size_t kElement = Format::kLanesPerElement;

  // Whether the reduction is only a copy. `sweep` could do it too, but would change the bits of a
  // NaN.
  static bool is_copy(const Reduction& job) {
    return job.sources.size() == 1 &&
           Format::lane_size(job.sources[0].partial) == Format::lane_size(job.partial);
  }

  static void copy(const Reduction& job, size_t lanes) {
    if (lanes == 0) return;
    const size_t nbytes = lanes * Format::lane_size(job.partial);
    std::memmove(job.target, job.sources[0].data, nbytes);
    if (job.mirror != nullptr) std::memmove(job.mirror, job.target, nbytes);
  }

  static size_t bulk(const Reduction& job, size_t end) {
    if (job.sources.size() != 2) return sweep<4, kVector>(job, job.sources, 0, end);
    // Two sources are the most common case. A local copy stays in registers, and the loop over
    // sources is unrolled.
    const Operand pair[] = {job.sources[0], job.sources[1]};
    return sweep<4, kVector>(job, pair, 0, end);
  }

  // Advances by kVectors vectors of kCount lanes for as long as they fit, and returns how far it
  // got. `job` is a copy because a store through std::byte* might change the original.
  template <size_t kVectors, size_t kCount>
  static size_t sweep(const Reduction job, std::span<const Operand> sources, size_t at,
                      size_t end) {
    const auto divisor = static_cast<Lane>(job.divisor);
    for (; end - at >= kVectors * kCount; at += kVectors * kCount) {
      Vector<Lane> results[kVectors];
      const auto for_each = [&](auto step) {
#pragma GCC unroll 4
        for (size_t i = 0; i < kVectors; ++i) step(results[i], at + i * kCount);
      };
      const auto store = [&](std::byte* to) {
        for_each([&](auto& result, size_t lane) {
          Format::template store<kCount>(to, job.partial, lane, result);
        });
      };

      // Start from the first source and not from the identity, because 0.0 + -0.0 would lose the
      // sign.
      if (sources.empty()) {
        for_each([](auto& result, size_t) { result = Rule::identity(); });
      } else {
        for_each([first = sources[0]](auto& result, size_t lane) {
          result = Format::template load<kCount>(first, lane);
        });
      }
      for (size_t next = 1; next < sources.size(); ++next) {
        for_each([source = sources[next]](auto& result, size_t lane) {
          result = Rule::combine(result, Format::template load<kCount>(source, lane));
        });
      }
      for_each([&](auto& result, size_t) { result = Rule::finish(result, divisor); });
      store(job.target);
      if (job.mirror != nullptr) store(job.mirror);
    }
    return at;
  }
};

}  // namespace ringway::RINGWAY_KERNEL_SET
