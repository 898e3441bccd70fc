// Finds out which kernel sets this CPU can run.
#include "kernels/kernels.hpp"
#include "kernels/sets.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ringway {
namespace {

#if defined(__x86_64__)

constexpr const Kernels* kSets[] = {&baseline::kKernels, &avx2::kKernels, &avx512::kKernels};

// __builtin_cpu_supports also checks that the operating system saves the wide registers.
size_t count_supported() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx2) return 1;
  return avx512 ? 3 : 2;
}

bool is_zen5_or_later() noexcept {
  constexpr unsigned kZen5 = 0x1a;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __builtin_cpu_init();
  if (!__builtin_cpu_is("amd") || __get_cpuid(1, &eax, &ebx, &ecx, &edx) == 0) return false;
  const unsigned family = (eax >> 8U & 0xfU) + (eax >> 20U & 0xffU);
  return family >= kZen5;
}

#else

constexpr const Kernels* kSets[] = {&baseline::kKernels};

size_t count_supported() { return 1; }

#endif

}  // namespace

#if defined(__x86_64__)
const bool kHasFastStrings = is_zen5_or_later();
#endif

std::span<const Kernels* const> supported_kernels() {
  static const size_t count = count_supported();
  return {kSets, count};
}

}  // namespace ringway
