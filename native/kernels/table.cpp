// Says which format and op serve each dtype. Compiled once per instruction set.
#include <type_traits>

#include "kernels/complex_ops.hpp"
#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"
#include "kernels/ops.hpp"
#include "kernels/reduce.hpp"
#include "kernels/sets.hpp"
#include "kernels/stream.hpp"

#define RINGWAY_QUOTE(text) #text
#define RINGWAY_NAME_OF(set) RINGWAY_QUOTE(set)

namespace ringway::RINGWAY_KERNEL_SET {
namespace {

template <class Format, template <class> class Operation>
constexpr Kernel kKernel = &Reducer<Format, Operation>::run;

// clang-format off
constexpr Kernel for_bool(Op op) {
  switch (op) {
    case Op::kSum: case Op::kMax: case Op::kOr: return kKernel<Bool, Or>;
    case Op::kProd: case Op::kMin: case Op::kAnd: return kKernel<Bool, And>;
    case Op::kXor: return kKernel<Bool, Xor>;
    default: return nullptr;
  }
}

template <class T>
constexpr Kernel for_integer(Op op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;  // only the order depends on the sign
  switch (op) {
    case Op::kSum: return kKernel<Wrapping, Sum>;
    case Op::kProd: return kKernel<Wrapping, Prod>;
    case Op::kMin: return kKernel<Plain<T>, Min>;
    case Op::kMax: return kKernel<Plain<T>, Max>;
    case Op::kAnd: return kKernel<Wrapping, And>;
    case Op::kOr: return kKernel<Wrapping, Or>;
    case Op::kXor: return kKernel<Wrapping, Xor>;
    default: return nullptr;
  }
}

template <class Format>
constexpr Kernel for_real(Op op) {
  switch (op) {
    case Op::kSum: return kKernel<Format, Sum>;
    case Op::kMean: return kKernel<Format, Mean>;
    case Op::kProd: return kKernel<Format, Prod>;
    case Op::kMin: return kKernel<Format, Min>;
    case Op::kMax: return kKernel<Format, Max>;
    default: return nullptr;
  }
}

template <class T>
constexpr Kernel for_complex(Op op) {
  switch (op) {
    case Op::kSum: return kKernel<Complex<T>, Sum>;
    case Op::kMean: return kKernel<Complex<T>, Mean>;
    case Op::kProd: return kKernel<Complex<T>, ComplexProd>;
    case Op::kMin: return kKernel<Complex<T>, ComplexMin>;
    case Op::kMax: return kKernel<Complex<T>, ComplexMax>;
    default: return nullptr;
  }
}

constexpr Kernel kernel_for(Dtype dtype, Op op) {
  switch (dtype) {
    case Dtype::kBool: return for_bool(op);
    case Dtype::kInt8: return for_integer<int8_t>(op);
    case Dtype::kInt16: return for_integer<int16_t>(op);
    case Dtype::kInt32: return for_integer<int32_t>(op);
    case Dtype::kInt64: return for_integer<int64_t>(op);
    case Dtype::kUint8: return for_integer<uint8_t>(op);
    case Dtype::kUint16: return for_integer<uint16_t>(op);
    case Dtype::kUint32: return for_integer<uint32_t>(op);
    case Dtype::kUint64: return for_integer<uint64_t>(op);
    case Dtype::kFloat16: return for_real<Half<Float16>>(op);
    case Dtype::kBfloat16: return for_real<Half<Bfloat16>>(op);
    case Dtype::kFloat32: return for_real<Plain<float>>(op);
    case Dtype::kFloat64: return for_real<Plain<double>>(op);
    case Dtype::kComplex64: return for_complex<float>(op);
    case Dtype::kComplex128: return for_complex<double>(op);
  }
  return nullptr;
}
// clang-format on

constexpr Kernels make_table() {
  Kernels table{.name = RINGWAY_NAME_OF(RINGWAY_KERNEL_SET), .reduce = {}, .stream = &stream};
  for (size_t dtype = 0; dtype < kDtypes; ++dtype) {
    for (size_t op = 0; op < kOps; ++op) {
      table.reduce[dtype][op] = kernel_for(static_cast<Dtype>(dtype), static_cast<Op>(op));
    }
  }
  return table;
}

}  // namespace

// Made by the compiler: code that filled it in at start-up would run on any CPU.
constinit const Kernels kKernels = make_table();

}  // namespace ringway::RINGWAY_KERNEL_SET
