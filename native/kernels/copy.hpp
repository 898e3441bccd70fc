// Two copy kernels: `copy` writes through the cache, and `stream` bypasses it on CPUs that have
// streaming stores.
#pragma once

#include "kernels/sets.hpp"
#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

#if defined(__x86_64__)

inline constexpr size_t kLine = 64;

inline void copy_as_string(std::byte* target, const std::byte* source, size_t nbytes) {
  const size_t head = -reinterpret_cast<uintptr_t>(target) % kLine;
  std::memcpy(target, source, kLine);  // this overlaps the rest, whose stores are aligned
  target += head;
  source += head;
  nbytes -= head;
  asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(nbytes) : : "memory");
}

inline void copy_as_vectors(std::byte* target, const std::byte* source, size_t nbytes) {
  using Words = Vector<long long>;
  constexpr size_t kStride = 4 * kVectorBytes;
  const auto move = [&](size_t at) {
    Words words[4];
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i)
      words[i] = read<Words, kVectorBytes>(source + at + i * kVectorBytes);
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) write<kVectorBytes>(target + at + i * kVectorBytes, words[i]);
  };
  move(0);  // the ends overlap the middle, whose stores are aligned
  size_t at = kStride - reinterpret_cast<uintptr_t>(target) % kVectorBytes;
  for (; at + kStride < nbytes; at += kStride) move(at);
  move(nbytes - kStride);
}

// From 2 KiB up, glibc's memcpy is `rep movsb`. On Zen 3 that is five times slower when the target
// lies a few bytes further into its page than the source, as a NumPy array does beside a slot. On
// Zen 5 it is the fastest way, and fourfold into lines that a core on another die has read.
inline void copy(std::byte* target, const std::byte* source, size_t nbytes) {
  if (nbytes < 2048) {
    if (nbytes > 0) std::memcpy(target, source, nbytes);
  } else if (kVectorBytes == 64 && kHasFastStrings) {  // so that tests on Zen 5 cover both branches
    copy_as_string(target, source, nbytes);
  } else {
    copy_as_vectors(target, source, nbytes);
  }
}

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

inline void copy(std::byte* target, const std::byte* source, size_t nbytes) {
  if (nbytes > 0) std::memcpy(target, source, nbytes);
}

inline void stream(std::byte* target, const std::byte* source, size_t nbytes) {
  copy(target, source, nbytes);
}

#endif

}  // namespace ringway::RINGWAY_KERNEL_SET
