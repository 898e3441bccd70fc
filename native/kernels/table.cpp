// The table of kernels: which format and op serve each dtype. This file is compiled once per
// instruction set.
#include <type_traits>

#include "kernels/complex_ops.hpp"
#include "kernels/copy.hpp"
#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"
#include "kernels/ops.hpp"
#include "kernels/reduce.hpp"
#include "kernels/sets.hpp"

#define RINGWAY_QUOTE(text) #text
#define RINGWAY_NAME_OF(set) RINGWAY_QUOTE(set)

namespace ringway::RINGWAY_KERNEL_SET {
namespace {

// Where an op treats the parts of an element alike, wide dtypes share the code of a narrow one.
template <class Format, template <class> class Operation,
          size_t kLanesPerElement = Format::kLanesPerElement>
void kernel(const Reduction& job) {
  Reducer<Format, Operation>::run(job, job.count * kLanesPerElement);
}

// clang-format off
constexpr Kernel for_bool(Op op) {
  switch (op) {
    case Op::kSum: case Op::kMax: case Op::kOr: return &kernel<Bool, Or>;
    case Op::kProd: case Op::kMin: case Op::kAnd: return &kernel<Bool, And>;
    case Op::kXor: return &kernel<Bool, Xor>;
    default: return nullptr;
  }
}

template <class T>
constexpr Kernel for_integer(Op op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;  // only the order depends on the sign
  switch (op) {
    case Op::kSum: return &kernel<Wrapping, Sum>;
    case Op::kProd: return &kernel<Wrapping, Prod>;
    case Op::kMin: return &kernel<Plain<T>, Min>;
    case Op::kMax: return &kernel<Plain<T>, Max>;
    case Op::kAnd: return &kernel<Plain<uint8_t>, And, sizeof(T)>;
    case Op::kOr: return &kernel<Plain<uint8_t>, Or, sizeof(T)>;
    case Op::kXor: return &kernel<Plain<uint8_t>, Xor, sizeof(T)>;
    default: return nullptr;
  }
}

template <class Format>
constexpr Kernel for_real(Op op) {
  switch (op) {
    case Op::kSum: return &kernel<Format, Sum>;
    case Op::kMean: return &kernel<Format, Mean>;
    case Op::kProd: return &kernel<Format, Prod>;
    case Op::kMin: return &kernel<Format, Min>;
    case Op::kMax: return &kernel<Format, Max>;
    default: return nullptr;
  }
}

template <class T>
constexpr Kernel for_complex(Op op) {
  switch (op) {
    case Op::kSum: return &kernel<Plain<T>, Sum, 2>;
    case Op::kMean: return &kernel<Plain<T>, Mean, 2>;
    case Op::kProd: return &kernel<Complex<T>, ComplexProd>;
    case Op::kMin: return &kernel<Complex<T>, ComplexMin>;
    case Op::kMax: return &kernel<Complex<T>, ComplexMax>;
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

constexpr Kernels make_table() noexcept {
  Kernels table{
      .name = RINGWAY_NAME_OF(RINGWAY_KERNEL_SET), .reduce = {}, .copy = &copy, .stream = &stream};
  for (size_t dtype = 0; dtype < kDtypes; ++dtype) {
    for (size_t op = 0; op < kOps; ++op) {
      table.reduce[dtype][op] = kernel_for(static_cast<Dtype>(dtype), static_cast<Op>(op));
    }
  }
  return table;
}

}  // namespace

// The table is constant-initialized, because start-up code compiled for this set would also run on
// CPUs that lack it.
constinit const Kernels kKernels = make_table();

}  // namespace ringway::RINGWAY_KERNEL_SET
