// Turns the program's buffers into memory that the engine can use.
//
// The engine takes packed memory: contiguous, in C order and in native byte order. A NumPy array of
// a numeric dtype needs no Python code, whatever its strides. src/ringway/comm/arrays.py converts
// any other buffer.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "bindings/interpreter.hpp"
#include "bindings/numpy.hpp"
#include "bindings/operation.hpp"

namespace ringway::python {

using Lengths = std::span<const npy_intp>;

// The shape of a result: `rows` rows, each of the shape `row`.
struct Shape {
  size_t rows;
  Lengths row;

  [[nodiscard]] size_t count() const;
  [[nodiscard]] nb::object as_tuple() const;
};

// A NumPy array of any layout, and what the engine needs to know about it.
struct Array {
  Array() = default;
  explicit Array(nb::object ndarray);

  [[nodiscard]] PyArrayObject* get() const {
    return reinterpret_cast<PyArrayObject*>(object.ptr());
  }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(PyArray_DATA(get())); }
  [[nodiscard]] PyObject* descr() const {
    return reinterpret_cast<PyObject*>(PyArray_DESCR(get()));
  }
  [[nodiscard]] Lengths shape() const {
    return {PyArray_DIMS(get()), static_cast<size_t>(PyArray_NDIM(get()))};
  }
  [[nodiscard]] size_t itemsize() const { return static_cast<size_t>(PyArray_ITEMSIZE(get())); }
  [[nodiscard]] size_t bytes() const { return count * itemsize(); }
  // How many of the engine's elements make one of NumPy's.
  [[nodiscard]] size_t scale() const { return dtype == kOpaque ? itemsize() : 1; }

  nb::object object;
  size_t count = 1;
  uint32_t digest = 0;  // of an opaque dtype
  Dtype dtype = kOpaque;
  bool is_packed = false;
};

bool is_number(PyObject* given);
// The engine's number for a NumPy dtype, and the reverse.
Dtype dtype_of(PyArray_Descr* descr);
PyArray_Descr* descr_of(Dtype dtype);

// Returns the argument `name` as an array over the same memory. A number is copied.
Array view(PyObject* given, const char* name);
Array writable_view(PyObject* given, const char* name);
// Returns a writable view of `out`, which must have the dtype of `x` unless it is empty.
Array out_view(PyObject* out, const Array& x);
// Returns a new packed array, for elements of the dtype of `like`.
Array new_array(const Array& like, Shape shape);
// Returns a uint8 array that owns the bytes.
nb::object array_of(Bytes bytes, size_t size);
[[noreturn]] void fail_out_shape(const Array& out, nb::handle shape);

// The next two return the memory for the engine, which `operation` keeps alive.
//
// Makes `target` the place of the result. With `keep`, the memory starts with its values.
std::span<std::byte> use_as_output(Operation& operation, const Array& target, bool keep = false);
// Copies `source` if it is not packed, or if it overlaps `output`. It may overlap if it starts
// exactly `allowed_at` bytes into `output`.
std::byte* use_as_input(Operation& operation, const Array& source, std::span<std::byte> output = {},
                        std::optional<size_t> allowed_at = std::nullopt);
// The dtype of the array as a message carries it. `operation` keeps the name alive.
Datatype datatype_of(Operation& operation, const Array& array);
// Reads a list of ringway.comm.arrays.StridedView.
std::vector<StridedView> read_views(nb::handle views);
// Returns the address of a NumPy array's data, the address that an int gives, or null for None.
std::byte* address_of(nb::handle given);

}  // namespace ringway::python
