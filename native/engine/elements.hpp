// What the engine knows about a call's elements: their size, and how they are reduced.
#pragma once

#include <cstddef>

#include "kernels/exact.hpp"
#include "kernels/kernels.hpp"

namespace ringway {

// Three more dtypes follow those of the kernels.
//
// Elements that can be moved but not reduced. They are counted in bytes.
inline constexpr auto kOpaque = static_cast<Dtype>(kDtypes);
// A Number, which stands for a scalar of any type.
inline constexpr auto kNumber = static_cast<Dtype>(kDtypes + 1);
// The dtype of a rank that contributes nothing to a result. Its call takes the dtype of the data
// that arrives.
inline constexpr auto kUntyped = static_cast<Dtype>(kDtypes + 2);

constexpr size_t element_size(Dtype dtype) {
  if (dtype < kOpaque) [[likely]] {
    return size_of(dtype);
  }
  return dtype == kNumber ? sizeof(Number) : 1;
}

constexpr bool is_integer_mean(Dtype dtype, Op op) {
  return op == Op::kMean && dtype >= Dtype::kInt8 && dtype <= Dtype::kUint64;
}

// The size of an element in a partial result. It is wider than the dtype where that would round or
// wrap.
constexpr size_t partial_size(Dtype dtype, Op op) {
  if (is_half(dtype)) return sizeof(float);
  return is_integer_mean(dtype, op) ? sizeof(WideInteger) : element_size(dtype);
}

// Returns null if the dtype cannot be reduced with that op.
inline Kernel find_kernel(const Kernels& kernels, Dtype dtype, Op op) {
  if (dtype >= kOpaque) return dtype == kNumber ? number_kernel(op) : nullptr;
  return is_integer_mean(dtype, op) ? integer_mean_kernel(dtype) : kernels.find(dtype, op);
}

}  // namespace ringway
