// Converts scalars to and from the Numbers that the engine reduces by the rules of Python.
//
// Ranks need not pass the same type: `sum([])` is an int where the others have floats. So a Number
// holds its kind beside its value, and native/kernels/exact.hpp combines them.
#pragma once

#include "bindings/interpreter.hpp"
#include "engine/elements.hpp"

namespace ringway::python {

// The dtype that the scalar would have as an array.
Dtype dtype_of_number(PyObject* x);
// `x` must have a numeric dtype.
Number encode_number(PyObject* x);
// Returns the result of a reduction to which this rank passed `x`.
nb::object decode_number(Number result, Op op, PyObject* x);

}  // namespace ringway::python
