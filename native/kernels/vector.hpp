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
#include <tuple>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>  // compiles a second faster than immintrin.h
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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

// Returns the vector whose lane i is lane(i). Compilers turn this into shuffles.
template <class T>
Vector<T> generate(auto lane) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Vector<T>{lane(kIndex)...};
  }(std::make_index_sequence<kLanes<T>>{});
}

template <class T>
Vector<T> splat(T value) {
  return value - Vector<T>{};
}

auto is_nan(auto values) { return values != values; }  // NOLINT(misc-redundant-expression)

// A T at any address. With memcpy, GCC moves SSE vectors through the stack and general registers.
template <class T>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  T value;
};

// The unsigned integer of 1, 2, 4 or 8 bytes.
template <size_t kBytes>
using Unsigned = std::tuple_element_t<std::countr_zero(kBytes),
                                      std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;

static_assert(std::endian::native == std::endian::little, "a word's low bytes are its first lanes");

// Reads the first kBytes of a vector, aligned or not, and leaves the others zero.
template <class V, size_t kBytes>
V read(const std::byte* from) {
  using Quads = Vector<uint64_t, sizeof(V) / 8>;
  if constexpr (kBytes == sizeof(V)) {
    return reinterpret_cast<const Unaligned<V>*>(from)->value;
  } else if constexpr (kBytes == 16) {
    const auto* quads = reinterpret_cast<const Unaligned<uint64_t>*>(from);
    return V(Quads{quads[0].value, quads[1].value});
  } else {
    return V(Quads{reinterpret_cast<const Unaligned<Unsigned<kBytes>>*>(from)->value});
  }
}

// Writes the first kBytes of a vector, aligned or not.
template <size_t kBytes, class V>
void write(std::byte* to, V values) {
  if constexpr (kBytes == sizeof(V)) {
    reinterpret_cast<Unaligned<V>*>(to)->value = values;
  } else {
    std::memcpy(to, &values, kBytes);
  }
}

}  // namespace ringway::RINGWAY_KERNEL_SET
