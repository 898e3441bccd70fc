// The tables that table.cpp defines, one each time it is compiled.
#pragma once

#include "kernels/kernels.hpp"

namespace ringway::baseline {
extern const Kernels kKernels;
}

#if defined(__x86_64__)
namespace ringway::avx2 {
extern const Kernels kKernels;
}
namespace ringway::avx512 {
extern const Kernels kKernels;
}
namespace ringway {
// Whether `rep movsb` is known to beat vector stores on this CPU.
extern const bool kHasFastStrings;
}  // namespace ringway
#endif
