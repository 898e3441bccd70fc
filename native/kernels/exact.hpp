// Reductions whose integers must not wrap: those of Python's numbers, and the mean of integer
// arrays. Speed matters little for either, so they are plain loops that are compiled once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/kernels.hpp"

namespace ringway {

// A number whose type may differ from rank to rank. native/bindings/numbers.cpp writes and reads
// it.
struct Number {
  // In the order in which they are promoted. kNone is the result of reducing no numbers.
  enum class Kind : uint8_t { kNone, kInteger, kReal, kComplex };
  static constexpr uint8_t kMixedTypes = 0;

  std::array<std::byte, 16> value{};  // a 128-bit integer, or two doubles
  Kind kind = Kind::kNone;
  uint8_t type = kMixedTypes;  // a code for the Python type, if all inputs had the same
  bool overflowed = false;     // an integer has lost its bits beyond the 128th
  std::array<std::byte, 13> unused{};
};
static_assert(sizeof(Number) == 32);

// Combines Numbers as Python would. The bitwise ops take integers only.
Kernel number_kernel(Op op);

// The partial results of an integer mean are sums of this type.
using WideInteger = __int128_t;

// Rounds the exact mean towards zero. Null if the dtype is not one of the integers.
Kernel integer_mean_kernel(Dtype dtype);

}  // namespace ringway
