// A copy that goes past the cache, on CPUs that have stores for it.
#pragma once

#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

#if defined(__x86_64__)

inline void stream_vector(std::byte* aligned_target, const std::byte* source) {
  const auto words = read<Vector<long long>, kVectorBytes>(source);
#if defined(__AVX512BW__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(aligned_target), words);
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(aligned_target), words);
#else
  _mm_stream_si128(reinterpret_cast<__m128i*>(aligned_target), words);
#endif
}

// Only whole cache lines are streamed: part of one would cost a read of the rest from memory.
inline void stream(std::byte* target, const std::byte* source, size_t nbytes) {
  constexpr size_t kLine = 64;
  const size_t head = -reinterpret_cast<uintptr_t>(target) % kLine;
  size_t at = 0;
  if (nbytes >= head + kLine) {
    std::memcpy(target, source, head);
    const size_t end = nbytes - (nbytes - head) % kLine;
#pragma GCC unroll 4
    for (at = head; at < end; at += kVectorBytes) stream_vector(target + at, source + at);
  }
  if (at < nbytes) std::memcpy(target + at, source + at, nbytes - at);
  _mm_sfence();  // a release store alone does not order streamed ones
}

#else

inline void stream(std::byte* target, const std::byte* source, size_t nbytes) {
  if (nbytes > 0) std::memcpy(target, source, nbytes);
}

#endif

}  // namespace ringway::RINGWAY_KERNEL_SET
