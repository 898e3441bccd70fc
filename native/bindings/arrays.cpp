#include "bindings/arrays.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>

namespace ringway::python {
namespace {

constexpr const char* kArraysModule = "ringway.comm.arrays";
constexpr const char* kDtypesModule = "ringway.comm.dtypes";

// The engine's dtypes by NumPy's type number, as far as they have been looked up.
constinit std::array<std::optional<Dtype>, 512> known_dtypes{};
constinit Imported element_of(kDtypesModule, "element_of");
constinit Imported native_dtype(kArraysModule, "native");

// The functions in this namespace are the rare cases, kept out of line so that the others are
// short.

// Whether the array has a numeric dtype in native byte order, so that only its strides may be
// unusual.
bool has_plain_elements(const Array& array) {
  return array.dtype != kOpaque && !PyArray_ISBYTESWAPPED(array.get());
}

std::vector<StridedView::Axis> axes_of(const Array& array) {
  std::vector<StridedView::Axis> axes(array.shape().size());
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    axes[axis] = {static_cast<size_t>(array.shape()[axis]), PyArray_STRIDES(array.get())[axis]};
  }
  return axes;
}

[[gnu::noinline]] Array packed_copy(const Array& array) {
  static constinit Imported packed(kArraysModule, "packed");
  if (!array.is_packed && !has_plain_elements(array)) return Array(packed(array.object));
  return Array(checked(PyArray_NewCopy(array.get(), NPY_CORDER)));
}

nb::object number_as_array(PyObject* number, const char* name) {
  int overflow = 0;
  if (PyLong_Check(number)) PyLong_AsLongAndOverflow(number, &overflow);
  if (overflow != 0) {
    fail(PyExc_ValueError, "%s=%S does not fit int64, in which Python's integers travel", name,
         number);
  }
  return checked(PyArray_FromAny(number, nullptr, 0, 0, NPY_ARRAY_ENSURECOPY, nullptr));
}

[[gnu::noinline]] nb::object convert(PyObject* given, const char* name) {
  static constinit Imported from_any(kArraysModule, "view");
  if (PyBytes_CheckExact(given) || PyByteArray_CheckExact(given)) {
    return checked(PyArray_FromBuffer(given, PyArray_DescrFromType(NPY_UINT8), -1, 0));
  }
  return is_number(given) ? number_as_array(given, name) : from_any(nb::handle(given), name);
}

[[gnu::noinline]] Dtype look_up_dtype(PyArray_Descr* descr) {
  return Dtype{field<uint8_t>(element_of(nb::handle(reinterpret_cast<PyObject*>(descr))), "code")};
}

[[gnu::noinline]] void inspect_opaque(Array& array) {
  static constinit Imported is_packed(kArraysModule, "is_packed");
  if (PyDataType_REFCHK(PyArray_DESCR(array.get()))) return;  // `view` refuses it
  array.digest = field<uint32_t>(element_of(nb::handle(array.descr())), "digest");
  array.is_packed = nb::cast<bool>(is_packed(array.object));
}

[[gnu::noinline]] bool overlaps_itself(const Array& array) {
  static constinit Imported has_close_elements(kArraysModule, "has_close_elements");
  if (array.count == 0) return false;
  const auto step = [](const StridedView::Axis& axis) {
    return static_cast<size_t>(std::abs(axis.stride));
  };
  std::vector<StridedView::Axis> axes = axes_of(array);
  std::ranges::sort(axes, {}, step);
  size_t reach = array.itemsize();
  for (const StridedView::Axis& axis : axes) {
    // Where axes interleave, only the elements' offsets can tell.
    if (axis.length > 1 && step(axis) < reach)
      return nb::cast<bool>(has_close_elements(array.object));
    reach += step(axis) * (axis.length - 1);
  }
  return false;
}

[[gnu::noinline]] bool have_equal_dtypes(const Array& one, const Array& other) {
  return native_dtype(nb::handle(one.descr())).equal(native_dtype(nb::handle(other.descr())));
}

std::vector<StridedView::Field> read_fields(nb::handle given) {
  std::vector<StridedView::Field> fields;
  for (const auto& [offset, size, swap] :
       nb::cast<std::vector<std::tuple<size_t, size_t, size_t>>>(given)) {
    fields.push_back({offset, size, swap});
  }
  return fields;
}

// Returns packed memory from which the engine unpacks the result into `target`.
[[gnu::noinline]] std::byte* stage_output(Operation& operation, const Array& target, bool keep) {
  static constinit Imported fields_of(kArraysModule, "fields_of");
  const size_t size = target.itemsize();
  std::vector<StridedView> views(1);
  views[0] = {target.data(), size, axes_of(target), {{0, size, 1}}};
  if (!has_plain_elements(target))
    views[0].fields = read_fields(fields_of(nb::handle(target.descr())));
  const Array memory = keep ? packed_copy(target) : new_array(target, {target.count, {}});
  operation.keep(memory.object);
  operation.unpack(memory.data(), std::move(views));
  return memory.data();
}

[[gnu::noinline]] Datatype opaque_datatype(Operation& operation, const Array& array) {
  static constinit Imported describe(kDtypesModule, "datatype_of");
  const nb::object described = describe(nb::handle(array.descr()));
  operation.keep(described);
  const auto [dtype, name] = nb::cast<std::pair<uint8_t, std::string_view>>(described);
  return {Dtype{dtype}, name};
}

}  // namespace

size_t Shape::count() const {
  size_t count = rows;
  for (const npy_intp length : row) {
    if (__builtin_mul_overflow(count, length, &count)) {
      fail(PyExc_ValueError, "the result has more elements than any array can hold");
    }
  }
  return count;
}

[[gnu::noinline]] nb::object Shape::as_tuple() const {
  nb::list lengths;
  lengths.append(rows);
  for (const npy_intp length : row) lengths.append(length);
  return nb::tuple(lengths);
}

Array::Array(nb::object ndarray) : object(std::move(ndarray)) {
  for (const npy_intp length : shape()) count *= static_cast<size_t>(length);
  dtype = dtype_of(PyArray_DESCR(get()));
  if (dtype != kOpaque) [[likely]] {
    is_packed = PyArray_IS_C_CONTIGUOUS(get()) && !PyArray_ISBYTESWAPPED(get());
  } else {
    inspect_opaque(*this);
  }
}

bool is_number(PyObject* given) {
  if (PyArray_CheckExact(given)) return false;
  return PyLong_Check(given) || PyFloat_Check(given) || PyArray_IsScalar(given, Generic) ||
         PyComplex_Check(given);
}

Dtype dtype_of(PyArray_Descr* descr) {
  const auto number = static_cast<size_t>(descr->type_num);
  if (number >= known_dtypes.size()) return kOpaque;
  if (!known_dtypes[number]) known_dtypes[number] = look_up_dtype(descr);
  return *known_dtypes[number];  // NOLINT(bugprone-unchecked-optional-access)
}

[[gnu::noinline]] PyArray_Descr* descr_of(Dtype dtype) {
  static constinit Imported by_code(kDtypesModule, "dtype_of");
  static constinit std::array<PyObject*, kDtypes> descrs{};
  PyObject*& descr = descrs.at(static_cast<size_t>(dtype));
  if (descr == nullptr) descr = by_code(static_cast<int>(dtype)).release().ptr();
  return reinterpret_cast<PyArray_Descr*>(descr);
}

Array view(PyObject* given, const char* name) {
  Array array(PyArray_CheckExact(given) ? nb::borrow(given) : convert(given, name));
  if (array.dtype == kOpaque && PyDataType_REFCHK(PyArray_DESCR(array.get()))) {
    fail(PyExc_TypeError,
         "%s has dtype %S, whose elements are references; use a numeric dtype, or the calls that "
         "end in _object",
         name, array.descr());
  }
  return array;
}

Array writable_view(PyObject* given, const char* name) {
  if (is_number(given)) {
    fail(PyExc_TypeError, "%s must be an array that can take the result, not a number", name);
  }
  Array array = view(given, name);
  if (!PyArray_ISWRITEABLE(array.get())) {
    fail(PyExc_ValueError, "%s is read-only, and this call writes to it", name);
  }
  if (!array.is_packed && overlaps_itself(array)) {
    fail(PyExc_ValueError, "%s has elements that share their memory, and this call writes to it",
         name);
  }
  return array;
}

Array out_view(PyObject* out, const Array& x) {
  Array array = writable_view(out, "out");
  const bool same = array.dtype == x.dtype && (x.dtype != kOpaque || have_equal_dtypes(array, x));
  if (!same && array.count > 0) {
    fail(PyExc_TypeError, "out has dtype %S, but x has dtype %S", array.descr(), x.descr());
  }
  return array;
}

[[gnu::noinline]] Array new_array(const Array& like, Shape shape) {
  if (shape.row.size() >= NPY_MAXDIMS) {
    fail(PyExc_ValueError, "the result would have more than %d dimensions", NPY_MAXDIMS);
  }
  std::array<npy_intp, NPY_MAXDIMS> lengths;  // NOLINT(*-member-init)
  lengths[0] = static_cast<npy_intp>(shape.rows);
  std::ranges::copy(shape.row, &lengths[1]);
  const bool is_native = like.is_packed || has_plain_elements(like);
  nb::object descr = is_native ? nb::borrow(like.descr()) : native_dtype(nb::handle(like.descr()));
  return Array(checked(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(descr.release().ptr()),
      static_cast<int>(shape.row.size() + 1), lengths.data(), nullptr, nullptr, 0, nullptr)));
}

nb::object array_of(Bytes bytes, size_t size) {
  std::byte* const data = bytes.release();
  nb::capsule owner(data, [](void* held) noexcept { std::free(held); });
  const auto length = static_cast<npy_intp>(size);
  nb::object array = checked(PyArray_SimpleNewFromData(1, &length, NPY_UINT8, data));
  PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr());
  return array;
}

void fail_out_shape(const Array& out, nb::handle shape) {
  fail(PyExc_ValueError, "out has shape %S, but the result has shape %S",
       nb::getattr(out.object, "shape").ptr(), shape.ptr());
}

std::span<std::byte> use_as_output(Operation& operation, const Array& target, bool keep) {
  operation.keep(target.object);
  return {target.is_packed ? target.data() : stage_output(operation, target, keep), target.bytes()};
}

std::byte* use_as_input(Operation& operation, const Array& source, std::span<std::byte> output,
                        std::optional<size_t> allowed_at) {
  std::byte* const data = source.data();
  const bool overlaps =
      data < output.data() + output.size() && output.data() < data + source.bytes();
  if (source.is_packed && (!overlaps || (allowed_at && data == output.data() + *allowed_at))) {
    operation.keep(source.object);
    return data;
  }
  const Array copy = packed_copy(source);
  operation.keep(copy.object);
  return copy.data();
}

Datatype datatype_of(Operation& operation, const Array& array) {
  return array.dtype != kOpaque ? Datatype{array.dtype, {}} : opaque_datatype(operation, array);
}

std::vector<StridedView> read_views(nb::handle views) {
  std::vector<StridedView> read;
  for (const nb::handle given : views) {
    const auto [base, element, shape, strides, fields] = nb::cast<
        std::tuple<nb::handle, size_t, std::vector<size_t>, std::vector<ptrdiff_t>, nb::handle>>(
        given);
    StridedView& one = read.emplace_back(StridedView{.base = address_of(base), .element = element});
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      one.axes.push_back({shape[axis], strides.at(axis)});
    }
    one.fields = read_fields(fields);
  }
  return read;
}

std::byte* address_of(nb::handle given) {
  if (given.is_none()) return nullptr;
  if (PyArray_Check(given.ptr())) {
    return static_cast<std::byte*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(given.ptr())));
  }
  return std::bit_cast<std::byte*>(nb::cast<uintptr_t>(given));
}

}  // namespace ringway::python
