// Stands in for the kernels under TSan, with the one reduction that the engine's test uses. TSan
// sees these reads and writes of shared memory, and the real kernels need not be compiled again.
#include <cstring>

#include "kernels/kernels.hpp"

namespace ringway {
namespace {

void sum(const Reduction& reduction) {
  for (size_t at = 0; at < reduction.count * sizeof(uint64_t); at += sizeof(uint64_t)) {
    uint64_t total = 0;
    for (const Operand& source : reduction.sources) {
      uint64_t value = 0;
      std::memcpy(&value, source.data + at, sizeof value);
      total += value;
    }
    std::memcpy(reduction.target + at, &total, sizeof total);
    if (reduction.mirror != nullptr) std::memcpy(reduction.mirror + at, &total, sizeof total);
  }
}

void copy(std::byte* target, const std::byte* source, size_t nbytes) {
  if (nbytes > 0) std::memcpy(target, source, nbytes);
}

constexpr Kernels kPlain = [] {
  Kernels plain{.name = "plain", .copy = copy, .stream = copy};
  plain.reduce[static_cast<size_t>(Dtype::kUint64)][static_cast<size_t>(Op::kSum)] = sum;
  return plain;
}();
constexpr const Kernels* kSets[] = {&kPlain};

}  // namespace

std::span<const Kernels* const> supported_kernels() { return kSets; }

}  // namespace ringway
