// Reduction and copy kernels, compiled once per instruction set and chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ringway {

// clang-format off
enum class Dtype : uint8_t {
  kBool, kInt8, kInt16, kInt32, kInt64, kUint8, kUint16, kUint32, kUint64,
  kFloat16, kBfloat16, kFloat32, kFloat64, kComplex64, kComplex128,
};
// clang-format on
inline constexpr size_t kDtypes = 15;

enum class Op : uint8_t { kSum, kMean, kProd, kMin, kMax, kAnd, kOr, kXor };
inline constexpr size_t kOps = 8;

inline constexpr uint8_t kDtypeSizes[kDtypes] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
constexpr size_t size_of(Dtype dtype) { return kDtypeSizes[static_cast<size_t>(dtype)]; }

// Half precision keeps its partial results as float32, so that it is rounded only once.
constexpr bool is_half(Dtype dtype) {
  return dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16;
}

struct Operand {
  const std::byte* data;
  bool partial;  // float32 elements if the dtype is half precision; otherwise it changes nothing
};

// result[i] = (sources[0][i] op sources[1][i]) op ..., or the op's identity if there is no source.
// Nothing need be aligned. A target may be exactly one of the sources (with equal element sizes),
// and overlaps none of them otherwise.
struct Reduction {
  std::span<const Operand> sources;
  std::byte* target;
  std::byte* mirror;  // a second place for the same result, or null
  size_t count;       // elements
  bool partial;       // whether the result is partial
  uint32_t divisor;   // what a mean is divided by, unless it is partial; at least 1
};

using Kernel = void (*)(const Reduction&);

struct Kernels {
  const char* name;              // "baseline", "avx2" or "avx512"
  Kernel reduce[kDtypes][kOps];  // null where the dtype has no such op
  // Like memcpy, but as fast at every alignment, and with null allowed for no bytes.
  void (*copy)(std::byte* target, const std::byte* source, size_t nbytes);
  // Like `copy`, but bypasses the cache, for results that are too large for it. It ends with a
  // fence.
  void (*stream)(std::byte* target, const std::byte* source, size_t nbytes);

  [[nodiscard]] Kernel find(Dtype dtype, Op op) const {
    return reduce[static_cast<size_t>(dtype)][static_cast<size_t>(op)];
  }
};

// The sets that this CPU can run, slowest first. All of them give the same bits, NaN included: a
// sum, mean or product gives the positive quiet NaN, and min and max give the first NaN, or the
// first of equal values. A lone source is copied as it is, unless it is bool, converted or divided.
std::span<const Kernels* const> supported_kernels();

inline const Kernels& best_kernels() { return *supported_kernels().back(); }

inline void copy_bytes(std::byte* target, const std::byte* source, size_t nbytes) {
  static const auto kCopy = best_kernels().copy;
  kCopy(target, source, nbytes);
}

}  // namespace ringway
