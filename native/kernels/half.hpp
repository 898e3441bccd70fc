// Conversions between half precision and float32. Narrowing rounds to nearest even. A NaN keeps its
// sign and the top of its payload.
#pragma once

#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kLanes<float>>;

// From 16-bit to 32-bit lanes, and back for values that fit. On x86, GCC makes several instructions
// of each __builtin_convertvector.
#if defined(__AVX512BW__)
// With a full mask, because the intrinsics without one draw warnings from GCC 12.
inline constexpr __mmask16 kAll = 0xffff;
inline Words extend(Halves h) { return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(h))); }
inline Halves pack(Words w) { return Halves(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(w))); }
#elif defined(__AVX2__)
inline Words extend(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
inline Halves pack(Words w) {
  const auto both = __m256i(w);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
#else
inline Words extend(Halves h) { return __builtin_convertvector(h, Words); }
inline Halves pack(Words w) { return __builtin_convertvector(w, Halves); }
#endif

// Drops the low kBits bits, rounding to nearest even. A carry into the exponent gives the right
// result.
template <unsigned kBits>
Words round_off(Words bits) {
  constexpr uint32_t kBelowHalf = (1U << (kBits - 1)) - 1;
  return (bits + kBelowHalf + ((bits >> kBits) & 1U)) >> kBits;
}

// The upper half of a float32.
struct Bfloat16 {
  static Floats widen(Halves h) { return Floats(extend(h) << 16U); }

  static Halves narrow(Floats f) {
    constexpr uint32_t kQuiet = 0x40;  // or a NaN with only low bits set would turn into infinity
    return pack(is_nan(f) ? (Words(f) >> 16U) | kQuiet : round_off<16>(Words(f)));
  }
};

// IEEE 754 binary16.
struct Float16 {
#if defined(__AVX512BW__)
  static Floats widen(Halves h) { return _mm512_maskz_cvtph_ps(kAll, __m256i(h)); }
  static Halves narrow(Floats f) {
    return Halves(_mm512_maskz_cvtps_ph(kAll, f, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__) && defined(__F16C__)
  static Floats widen(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
  static Halves narrow(Floats f) { return Halves(_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__)
  static Floats widen(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
  static Halves narrow(Floats f) { return Halves(vcvt_f16_f32(f)); }
#else
  // The software conversion gives the same bits as the instructions, which make every NaN quiet.
  static constexpr unsigned kExtraBits = 13;                // in float32's fraction
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;  // between the two exponents

  static Floats widen(Halves h) {
    const Words sign = (extend(h) & 0x8000U) << 16U;
    const Words shifted = (extend(h) & 0x7fffU) << kExtraBits;
    const auto normal = Floats(shifted + kRebias);
    // A subnormal has no leading one: take off what reading it as a normal number put in.
    const Floats finite = normal < 0x1p-14F ? (normal - 0x1p-15F) * 2.0F : normal;
    const Words special = shifted | (normal > 0x1p16F ? 0x7fc00000U : 0x7f800000U);
    return Floats(sign | (normal < 0x1p16F ? Words(finite) : special));
  }

  static Halves narrow(Floats f) {
    const Words sign = (Words(f) >> 16U) & 0x8000U;
    const Words bits = Words(f) & 0x7fffffffU;
    const auto size = Floats(bits);
    // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
    const Words subnormal = Words(size + 0.5F) - Words(splat(0.5F));
    const Words finite = size < 0x1p-14F ? subnormal : round_off<kExtraBits>(bits - kRebias);
    const Words special = is_nan(f) ? ((bits >> kExtraBits) & 0x1ffU) | 0x7e00U : 0x7c00U;
    return pack(sign | (size < 0x1p16F ? finite : special));
  }
#endif
};

}  // namespace ringway::RINGWAY_KERNEL_SET
