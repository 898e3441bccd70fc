// Vectors as wide as the registers of the instruction set being compiled, in the vector extensions
// of GCC and clang: operators work lane by lane, and `mask ? a : b` blends.
//
// All that is compiled per set lives in the set's own namespace, so that the linker never takes one
// set's inline function for another's.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace ringway::RINGWAY_KERNEL_SET {

#if defined(__AVX512BW__)
inline constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr size_t kVectorBytes = 32;
#else
inline constexpr size_t kVectorBytes = 16;
#endif

template <class T>
inline constexpr size_t kLanes = kVectorBytes / sizeof(T);

template <class T, size_t kCount = kLanes<T>>
using Vector [[gnu::vector_size(kCount * sizeof(T))]] = T;

// The vector whose lane i is lane(i). Compilers see broadcasts and shuffles in this.
template <class T>
Vector<T> generate(auto lane) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Vector<T>{lane(kIndex)...};
  }(std::make_index_sequence<kLanes<T>>{});
}

template <class T>
Vector<T> splat(T value) {
  return generate<T>([=](size_t) { return value; });
}

auto is_nan(auto values) { return values != values; }

// Reads kCount lanes, aligned or not, and leaves the others zero.
template <class T, size_t kCount, class V = Vector<T>>
V read_lanes(const std::byte* from) {
  if constexpr (kCount * sizeof(T) == sizeof(V)) {
    V all;
    std::memcpy(&all, from, sizeof all);
    return all;
  } else {
    // Copying into part of a vector would go through the stack, and stall the load that follows.
    static_assert(kCount <= 2);
    T few[2] = {};
    std::memcpy(few, from, kCount * sizeof(T));
    return V{few[0], few[1]};
  }
}

// Writes the first kCount lanes, aligned or not.
template <size_t kCount>
void write_lanes(std::byte* to, auto values) {
  std::memcpy(to, &values, kCount * sizeof(values[0]));
}

}  // namespace ringway::RINGWAY_KERNEL_SET
