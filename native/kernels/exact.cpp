#include "kernels/exact.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <compare>
#include <complex>
#include <cstring>

namespace ringway {
namespace {

using Complex = std::complex<double>;

template <class T>
T load(const std::byte* elements, size_t index) {
  T value{};
  std::memcpy(&value, elements + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void store(const Reduction& reduction, size_t index, const T& value) {
  for (std::byte* const elements : {reduction.target, reduction.mirror}) {
    if (elements != nullptr) std::memcpy(elements + index * sizeof value, &value, sizeof value);
  }
}

// Numbers

bool is_integer(const Number& number) { return number.kind == Number::Kind::kInteger; }

WideInteger as_integer(const Number& number) { return std::bit_cast<WideInteger>(number.value); }

Complex as_complex(const Number& number) {
  if (is_integer(number)) return static_cast<double>(as_integer(number));
  const auto [real, imag] = std::bit_cast<std::array<double, 2>>(number.value);
  return {real, imag};
}

void set(Number& number, WideInteger value) {
  number.value = std::bit_cast<decltype(number.value)>(value);
}

void set(Number& number, Complex value) {
  number.value = std::bit_cast<decltype(number.value)>(std::array{value.real(), value.imag()});
}

bool is_nan(const Number& number) {
  return std::isnan(as_complex(number).real()) || std::isnan(as_complex(number).imag());
}

// Orders by the real part and then by the imaginary part, as NumPy does. `b` is not an integer.
std::partial_ordering compare_with_inexact(const Number& a, const Number& b) {
  const Complex x = as_complex(a);
  const Complex y = as_complex(b);
  if (x.real() != y.real()) return x.real() <=> y.real();
  if (is_integer(a)) {  // `a` may equal `b` only because it was rounded
    if (y.real() >= 0x1p127) return std::partial_ordering::less;
    const auto exact = static_cast<WideInteger>(y.real());
    if (as_integer(a) != exact) return as_integer(a) <=> exact;
  }
  return x.imag() <=> y.imag();
}

std::partial_ordering compare(const Number& a, const Number& b) {
  if (!is_integer(b)) return compare_with_inexact(a, b);
  if (!is_integer(a)) return 0 <=> compare_with_inexact(b, a);
  return as_integer(a) <=> as_integer(b);
}

// The first NaN wins, and so does the first of two equal numbers.
Number choose(Op op, const Number& a, const Number& b) {
  if (is_nan(a) || is_nan(b)) return is_nan(a) ? a : b;
  const bool b_wins = op == Op::kMin ? compare(a, b) > 0 : compare(a, b) < 0;
  return b_wins ? b : a;
}

Number calculate_integers(Op op, WideInteger a, WideInteger b) {
  Number number{.kind = Number::Kind::kInteger};
  WideInteger result = 0;
  switch (op) {
    case Op::kAnd:
      result = a & b;
      break;
    case Op::kOr:
      result = a | b;
      break;
    case Op::kXor:
      result = a ^ b;
      break;
    case Op::kProd:
      number.overflowed = __builtin_mul_overflow(a, b, &result);
      break;
    default:
      number.overflowed = __builtin_add_overflow(a, b, &result);
  }
  set(number, result);
  return number;
}

Number calculate(Op op, const Number& a, const Number& b) {
  if (is_integer(a) && is_integer(b)) return calculate_integers(op, as_integer(a), as_integer(b));
  Number number{.kind = std::max(a.kind, b.kind)};
  const Complex x = as_complex(a);
  const Complex y = as_complex(b);
  if (op != Op::kProd) {
    set(number, x + y);
  } else if (number.kind == Number::Kind::kComplex) {
    set(number, x * y);
  } else {
    set(number, Complex(x.real() * y.real()));
  }
  return number;
}

Number combine(Op op, const Number& a, const Number& b) {
  if (a.kind == Number::Kind::kNone) return b;
  if (b.kind == Number::Kind::kNone) return a;
  Number result = op == Op::kMin || op == Op::kMax ? choose(op, a, b) : calculate(op, a, b);
  result.type = a.type == b.type ? a.type : Number::kMixedTypes;
  result.overflowed = result.overflowed || a.overflowed || b.overflowed;
  return result;
}

template <Op kOp>
void reduce_numbers(const Reduction& reduction) {
  for (size_t index = 0; index < reduction.count; ++index) {
    Number result;
    for (const Operand& source : reduction.sources) {
      result = combine(kOp, result, load<Number>(source.data, index));
    }
    if (kOp == Op::kMean && !reduction.partial && result.kind != Number::Kind::kNone) {
      set(result, as_complex(result) / static_cast<double>(reduction.divisor));
      result.kind = std::max(result.kind, Number::Kind::kReal);
    }
    store(reduction, index, result);
  }
}

// Integer means

template <class T>
void average(const Reduction& reduction) {
  for (size_t index = 0; index < reduction.count; ++index) {
    WideInteger sum = 0;
    for (const auto& [data, partial] : reduction.sources) {
      sum += partial ? load<WideInteger>(data, index) : WideInteger{load<T>(data, index)};
    }
    if (reduction.partial) {
      store(reduction, index, sum);
    } else {
      store(reduction, index, static_cast<T>(sum / reduction.divisor));
    }
  }
}

}  // namespace

Kernel number_kernel(Op op) {
  static constexpr std::array<Kernel, kOps> kKernels = {
      reduce_numbers<Op::kSum>, reduce_numbers<Op::kMean>, reduce_numbers<Op::kProd>,
      reduce_numbers<Op::kMin>, reduce_numbers<Op::kMax>,  reduce_numbers<Op::kAnd>,
      reduce_numbers<Op::kOr>,  reduce_numbers<Op::kXor>};
  return kKernels[static_cast<size_t>(op)];
}

Kernel integer_mean_kernel(Dtype dtype) {
  static constexpr std::array<Kernel, kDtypes> kKernels = {
      nullptr,          average<int8_t>,   average<int16_t>,  average<int32_t>, average<int64_t>,
      average<uint8_t>, average<uint16_t>, average<uint32_t>, average<uint64_t>};
  return kKernels[static_cast<size_t>(dtype)];
}

}  // namespace ringway
