#include "bindings/arguments.hpp"

#include <climits>

#include "bindings/numpy.hpp"

namespace ringway::python {
namespace {

constexpr size_t kMaxRows = size_t{1} << 48;  // the size of the address space

// Returns the value of an integer of any type, or LONG_MIN or LONG_MAX if it lies beyond them.
// Returns nothing for another object.
std::optional<long> integer_value(PyObject* given) {
  int overflow = 0;
  const long value = PyLong_AsLongAndOverflow(given, &overflow);
  if (value != -1) [[likely]] {
    return value;
  }
  if (overflow != 0) return overflow < 0 ? LONG_MIN : LONG_MAX;
  if (PyErr_Occurred() == nullptr) return value;
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return std::nullopt;
}

long read_integer(const Arguments& given, Parameter which) {
  if (const std::optional<long> value = integer_value(given[which])) return *value;
  fail(PyExc_TypeError, "%s must be an integer, not %R", kParameterNames[which], given[which]);
}

int32_t check_rank(long rank, const Operation& operation, const Arguments& given, Parameter which) {
  const int size = operation.handle.context().size();
  if (rank >= 0 && rank < size) return static_cast<int32_t>(rank);
  fail(PyExc_ValueError, "%s=%S is not a rank of this group, which has 0 to %d",
       kParameterNames[which], checked(PyNumber_Index(given[which])).ptr(), size - 1);
}

[[noreturn]] void fail_not_integers(const char* name, PyObject* values) {
  fail(PyExc_TypeError, "%s must be integers, one per rank, not %R", name, values);
}

// Appends the entries of any iterable of integers. A negative one wraps.
void append_entries(Bounds& entries, PyObject* values, const char* name) {
  if (PyArray_CheckExact(values)) {
    auto* const array = reinterpret_cast<PyArrayObject*>(values);
    if (PyArray_NDIM(array) == 1 && PyArray_TYPE(array) == NPY_INT64 &&
        PyArray_ISCARRAY_RO(array)) {
      const auto* const first = static_cast<const size_t*>(PyArray_DATA(array));
      entries.insert(entries.end(), first, first + PyArray_DIM(array, 0));
      return;
    }
  }
  require_order(values, name);
  const nb::object items = nb::steal(PySequence_Fast(values, ""));
  if (!items.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    fail_not_integers(name, values);
  }
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(items.ptr()); ++index) {
    const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(items.ptr(), index));
    const std::optional<long> value = integer_value(item.ptr());
    if (!value) fail_not_integers(name, values);
    entries.push_back(static_cast<size_t>(*value));
  }
}

}  // namespace

int32_t read_rank(const Operation& operation, const Arguments& given, Parameter which) {
  return given[which] == nullptr ? 0
                                 : check_rank(read_integer(given, which), operation, given, which);
}

int32_t read_peer(const Operation& operation, const Arguments& given, Parameter which) {
  if (which == kSource && given[which] == Py_None) return kAny;
  const long rank = read_integer(given, which);
  return rank == kNoRank ? kNoRank : check_rank(rank, operation, given, which);
}

int32_t read_tag(const Arguments& given, Parameter which) {
  const long tag = read_integer(given, which);
  if (tag >= 0 && tag <= INT32_MAX) return static_cast<int32_t>(tag);
  fail(PyExc_ValueError, "%s=%S is not between 0 and %d", kParameterNames[which],
       checked(PyNumber_Index(given[which])).ptr(), INT32_MAX);
}

bool read_flag(const Arguments& given, Parameter which) {
  const int flag = given[which] == nullptr ? 0 : PyObject_IsTrue(given[which]);
  if (flag < 0) throw nb::python_error();
  return flag != 0;
}

Bounds read_counts(const Operation& operation, const Arguments& given, Parameter which) {
  const char* const name = kParameterNames[which];
  const size_t ranks = operation.handle.ranks();
  Bounds sums;
  sums.reserve(ranks + 1);
  sums.push_back(0);
  append_entries(sums, given[which], name);
  if (sums.size() != ranks + 1) {
    fail(PyExc_ValueError, "%s has %zu entries, but the group has %zu ranks", name, sums.size() - 1,
         ranks);
  }
  for (size_t rank = 1; rank <= ranks; ++rank) {
    if (const auto entry = static_cast<long>(sums[rank]); entry < 0) {
      fail(PyExc_ValueError, "%s has the negative entry %ld", name, entry);
    }
    sums[rank] += sums[rank - 1];
    if (sums[rank] > kMaxRows) {
      fail(PyExc_ValueError, "%s adds up to %zu or more, more rows than any array can hold", name,
           sums[rank]);
    }
  }
  return sums;
}

void require_order(PyObject* given, const char* name) {
  static constinit Imported mapping("collections.abc", "Mapping");
  static constinit Imported set("collections.abc", "Set");
  if (PyList_Check(given) || PyTuple_Check(given) || PyArray_Check(given)) return;
  if (nb::isinstance(given, mapping.get()) || nb::isinstance(given, set.get())) {
    fail(PyExc_TypeError, "%s must be a sequence in rank order, not a %S", name,
         checked(PyType_GetName(Py_TYPE(given))).ptr());
  }
}

}  // namespace ringway::python
