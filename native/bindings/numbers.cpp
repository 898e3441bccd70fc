#include "bindings/numbers.hpp"

#include <bit>
#include <cmath>

#include "bindings/arrays.hpp"
#include "bindings/native_calls.hpp"

namespace ringway::python {
namespace {

using NumberKind = Number::Kind;
using NumberValue = decltype(Number::value);

// The codes of Number::type. The result keeps a type that all ranks gave, if it is one of these.
constexpr uint8_t kBoolType = 1;
constexpr uint8_t kFirstNumpyType = 2;

constexpr bool is_integer(Dtype dtype) { return dtype >= Dtype::kInt8 && dtype <= Dtype::kUint64; }
constexpr bool is_arithmetic(Op op) { return op == Op::kSum || op == Op::kMean || op == Op::kProd; }

uint8_t type_code(PyObject* x) {
  if (PyLong_CheckExact(x) || PyFloat_CheckExact(x)) return Number::kMixedTypes;
  if (PyBool_Check(x)) return kBoolType;
  if (!PyArray_IsScalar(x, Generic)) return Number::kMixedTypes;
  return static_cast<uint8_t>(kFirstNumpyType + static_cast<uint8_t>(dtype_of_number(x)));
}

void set_integer(Number& number, WideInteger value) {
  number.kind = NumberKind::kInteger;
  number.value = std::bit_cast<NumberValue>(value);
}

void set_parts(Number& number, NumberKind kind, Py_complex parts) {
  number.kind = kind;
  number.value = std::bit_cast<NumberValue>(parts);
}

void encode_integer(Number& number, PyObject* x) {
  int overflow = 0;
  const long small = PyLong_AsLongAndOverflow(x, &overflow);
  if (overflow == 0) return set_integer(number, small);
  const long high = PyLong_AsLongAndOverflow((nb::handle(x) >> nb::int_(64)).ptr(), &overflow);
  number.overflowed = overflow != 0;
  set_integer(number, overflow != 0 ? 0 : WideInteger{high} << 64 | PyLong_AsUnsignedLongMask(x));
}

nb::object integer_object(WideInteger value) {
  if (value == static_cast<long>(value)) return checked(PyLong_FromLong(static_cast<long>(value)));
  const nb::object high = nb::int_(static_cast<long>(value >> 64));
  return (high << nb::int_(64)) | nb::int_(static_cast<unsigned long>(value));
}

// What an exclusive scan gives to rank 0, in the type of its `x`.
Number identity(Op op, PyObject* x) {
  const Dtype dtype = dtype_of_number(x);
  Number number{.type = type_code(x)};
  if (dtype == Dtype::kBool) {
    set_integer(number, op == Op::kProd || op == Op::kMin || op == Op::kAnd ? 1 : 0);
  } else if (is_integer(dtype)) {
    const bool is_signed = dtype <= Dtype::kInt64;
    const WideInteger high = (WideInteger{1} << (8 * size_of(dtype) - (is_signed ? 1 : 0))) - 1;
    WideInteger value = op == Op::kProd ? 1 : 0;
    if (op == Op::kMin) value = high;
    if (op == Op::kMax && is_signed) value = -high - 1;
    set_integer(number, op == Op::kAnd ? -1 : value);
  } else {
    Py_complex parts{op == Op::kProd ? 1.0 : 0.0, 0.0};
    if (op == Op::kMin) parts = {HUGE_VAL, HUGE_VAL};
    if (op == Op::kMax) parts = {-HUGE_VAL, -HUGE_VAL};
    set_parts(number, dtype >= Dtype::kComplex64 ? NumberKind::kComplex : NumberKind::kReal, parts);
  }
  return number;
}

// Whether the result has the operands' type. A sum of bools is an int, and a mean a float.
bool keeps_type(Dtype dtype, Op op) {
  return dtype == Dtype::kBool ? !is_arithmetic(op) : op != Op::kMean || !is_integer(dtype);
}

// The value as an array of that dtype would hold it: integers wrap, and floats round.
nb::object numpy_scalar(Number number, Dtype dtype) {
  static_assert(std::endian::native == std::endian::little, "an integer is cut to its first bytes");
  static constinit Imported rounded("ringway.comm.arrays", "rounded");
  PyArray_Descr* const descr = descr_of(dtype);
  const auto parts = std::bit_cast<Py_complex>(number.value);
  if (is_half(dtype)) return rounded(parts.real, nb::handle(reinterpret_cast<PyObject*>(descr)));
  if (dtype == Dtype::kFloat32 || dtype == Dtype::kComplex64) {
    float narrow[] = {static_cast<float>(parts.real), static_cast<float>(parts.imag)};
    return checked(PyArray_Scalar(narrow, descr, nullptr));
  }
  return checked(PyArray_Scalar(number.value.data(), descr, nullptr));
}

}  // namespace

Dtype dtype_of_number(PyObject* x) {
  if (PyLong_Check(x)) return PyBool_Check(x) ? Dtype::kBool : Dtype::kInt64;
  if (PyFloat_Check(x)) return Dtype::kFloat64;
  if (PyComplex_Check(x)) return Dtype::kComplex128;
  const nb::object descr = checked(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(x)));
  return dtype_of(reinterpret_cast<PyArray_Descr*>(descr.ptr()));
}

Number encode_number(PyObject* x) {
  Number number{.type = type_code(x)};
  const Dtype dtype = dtype_of_number(x);
  if (dtype == Dtype::kBool) {
    set_integer(number, PyObject_IsTrue(x));
  } else if (is_integer(dtype)) {
    encode_integer(number, checked(PyNumber_Index(x)).ptr());
  } else if (dtype >= Dtype::kComplex64) {
    set_parts(number, NumberKind::kComplex, PyComplex_AsCComplex(x));
  } else {
    set_parts(number, NumberKind::kReal, {PyFloat_AsDouble(x), 0.0});
  }
  return number;
}

nb::object decode_number(Number result, Op op, PyObject* x) {
  if (result.kind == NumberKind::kNone) result = identity(op, x);
  if (result.type >= kFirstNumpyType) {
    const auto dtype = static_cast<Dtype>(result.type - kFirstNumpyType);
    if (keeps_type(dtype, op)) return numpy_scalar(result, dtype);
  }
  if (result.overflowed) {
    fail(PyExc_OverflowError,
         "op=\"%s\" met an integer of more than 128 bits; use floats, or allreduce_object",
         kOpNames[static_cast<size_t>(op)]);
  }
  const auto parts = std::bit_cast<Py_complex>(result.value);
  if (result.kind == NumberKind::kComplex) return checked(PyComplex_FromCComplex(parts));
  if (result.kind == NumberKind::kReal) return checked(PyFloat_FromDouble(parts.real));
  const auto integer = std::bit_cast<WideInteger>(result.value);
  // The engine only copies a single number, even for a mean.
  if (op == Op::kMean) return checked(PyFloat_FromDouble(static_cast<double>(integer)));
  if (result.type == kBoolType && !is_arithmetic(op)) return nb::bool_(integer != 0);
  return integer_object(integer);
}

}  // namespace ringway::python
