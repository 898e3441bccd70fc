#include "bindings/native_calls.hpp"

#include <algorithm>
#include <climits>
#include <optional>
#include <span>

#include "bindings/numpy.hpp"

namespace ringway::python {
namespace {

constexpr std::array<const char*, kOps> kOpNames = {"sum", "mean", "prod", "min",
                                                    "max", "and",  "or",   "xor"};
std::array<PyObject*, kOps> op_names{};
std::array<Dtype, 512> dtype_by_number{};  // kOpaque where the engine has none
PyTypeObject* status_type = nullptr;
const Kernels* kernels = nullptr;

// A C-contiguous NumPy array of a dtype that the engine knows. It converts to false if the object
// is anything else.
struct Array {
  Array() = default;
  explicit Array(PyObject* given) {
    if (given == nullptr || !PyArray_CheckExact(given)) return;
    auto* const array = reinterpret_cast<PyArrayObject*>(given);
    const auto number = static_cast<size_t>(PyArray_TYPE(array));
    if (number >= dtype_by_number.size() || dtype_by_number[number] == kOpaque) return;
    if (!PyArray_IS_C_CONTIGUOUS(array) || PyArray_ISBYTESWAPPED(array)) return;
    object = array;
    dtype = dtype_by_number[number];
    data = static_cast<std::byte*>(PyArray_DATA(array));
    shape = {PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))};
    for (const npy_intp length : shape) count *= static_cast<size_t>(length);
  }

  explicit operator bool() const { return object != nullptr; }
  [[nodiscard]] bool writable() const { return object != nullptr && PyArray_ISWRITEABLE(object); }
  [[nodiscard]] size_t bytes() const { return count * size_of(dtype); }
  [[nodiscard]] nb::object borrow() const {
    return nb::borrow(reinterpret_cast<PyObject*>(object));
  }
  [[nodiscard]] bool divides_by(size_t ranks) const {
    return object != nullptr && !shape.empty() && static_cast<size_t>(shape[0]) % ranks == 0;
  }
  // Whether this array can hold a result of `elements` elements that is computed from `x`.
  [[nodiscard]] bool fits(const Array& x, size_t elements) const {
    return writable() && dtype == x.dtype && count == elements &&
           (data + bytes() <= x.data || x.data + x.bytes() <= data);
  }

  PyArrayObject* object = nullptr;
  Dtype dtype = kOpaque;
  std::byte* data = nullptr;
  std::span<const npy_intp> shape;
  size_t count = 1;
};

bool absent(PyObject* given) { return given == nullptr || given == Py_None; }

// Returns `out` if it was given, or else a new array of `rows` rows of the shape `row`.
nb::object out_or_new(PyObject* out, const Array& x, size_t rows, std::span<const npy_intp> row) {
  if (!absent(out)) return nb::borrow(out);
  if (row.size() >= NPY_MAXDIMS) return {};
  std::array<npy_intp, NPY_MAXDIMS> shape;  // NOLINT(*-member-init)
  shape[0] = static_cast<npy_intp>(rows);
  std::ranges::copy(row, &shape[1]);
  PyObject* const fresh =
      PyArray_SimpleNew(static_cast<int>(row.size() + 1), shape.data(), PyArray_TYPE(x.object));
  if (fresh == nullptr) throw nb::python_error();
  return nb::steal(fresh);
}

// Returns the int `given` if it is in [0, limit), `otherwise` if no argument was given, and else
// nothing.
std::optional<int32_t> number(PyObject* given, std::optional<int32_t> otherwise, long limit) {
  if (given == nullptr || (given == Py_None && otherwise == kAny)) return otherwise;
  if (!PyLong_CheckExact(given)) return std::nullopt;
  int overflow = 0;
  const long value = PyLong_AsLongAndOverflow(given, &overflow);
  if (value < 0 || value >= limit) return std::nullopt;
  return static_cast<int32_t>(value);
}

// Fills in `call`. Returns false unless the array, the op and the root are all valid for a native
// call.
bool describe(Call& call, Kind kind, const GroupHandle& handle, const Arguments& given,
              const Array& x) {
  const std::optional<int32_t> root = number(given[kRoot], 0, handle.context().size());
  if (!x || !root) return false;
  call.count = x.count;
  call.root = static_cast<uint32_t>(*root) & 0xfffffU;
  call.kind = kind;
  call.dtype = x.dtype;
  if (given[kOp] == nullptr) return true;
  const auto index =
      static_cast<size_t>(std::ranges::find(op_names, given[kOp]) - op_names.begin());
  if (index == kOps) return false;
  call.op = static_cast<Op>(index);
  return kernels->find(call.dtype, call.op) != nullptr;
}

bool is_root(const GroupHandle& handle, const Call& call) {
  return static_cast<int>(call.root) == handle.context().rank;
}

size_t ranks(const GroupHandle& handle) { return handle.context().members.size(); }

// Runs a collective. Returns `output`, or None if there is none.
nb::object run(GroupHandle& handle, const Call& call, const Array& input, const Array& output) {
  const size_t bytes = call.count * element_size(call.dtype);
  Collective collective(handle.context(), handle.plan_for(call, bytes), call);
  collective.input.base = input.data;
  collective.output.base = output.data;
  ++GroupHandle::collectives_started;
  handle.run(collective, bytes);
  return output ? output.borrow() : nb::none();
}

nb::object barrier(GroupHandle& handle, const Arguments& /*given*/) {
  return run(handle, Call{}, {}, {});
}

template <Kind kKind>
nb::object elementwise(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  const bool exclusive = given[kExclusive] == Py_True;
  if (given[kExclusive] != nullptr && !PyBool_Check(given[kExclusive])) return {};
  Call call{};
  if (!describe(call, exclusive ? Kind::kExscan : kKind, handle, given, x)) return {};
  if (kKind == Kind::kReduce && !is_root(handle, call)) return run(handle, call, x, {});
  if (absent(given[kOut]) || given[kOut] == given[kX]) {
    return x.writable() ? run(handle, call, x, x) : nb::object();
  }
  const Array out(given[kOut]);
  if (!out.fits(x, x.count) || !std::ranges::equal(out.shape, x.shape)) return {};
  return run(handle, call, x, out);
}

nb::object broadcast(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  Call call{};
  if (!describe(call, Kind::kBroadcast, handle, given, x)) return {};
  return is_root(handle, call) || x.writable() ? run(handle, call, x, x) : nb::object();
}

template <Kind kKind>
nb::object gather(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  Call call{};
  if (!describe(call, kKind, handle, given, x)) return {};
  if (kKind == Kind::kGather && !is_root(handle, call)) return run(handle, call, x, {});
  const nb::object result = out_or_new(given[kOut], x, ranks(handle), x.shape);
  const Array out(result.ptr());
  if (kKind == Kind::kAllgather) call.count *= ranks(handle);
  return out.fits(x, x.count * ranks(handle)) ? run(handle, call, x, out) : nb::object();
}

nb::object scatter(GroupHandle& handle, const Arguments& given) {
  const Array out(given[kOut]);
  Call call{};
  if (given[kX] == nullptr || !describe(call, Kind::kScatter, handle, given, out)) return {};
  if (!is_root(handle, call)) return out.writable() ? run(handle, call, {}, out) : nb::object();
  const Array x(given[kX]);
  if (!x.divides_by(ranks(handle)) || !out.fits(x, x.count / ranks(handle))) return {};
  return run(handle, call, x, out);
}

template <Kind kKind>
nb::object divide(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  Call call{};
  if (!describe(call, kKind, handle, given, x) || !x.divides_by(ranks(handle))) return {};
  const size_t shrink = kKind == Kind::kReduceScatter ? ranks(handle) : 1;
  const nb::object result =
      out_or_new(given[kOut], x, static_cast<size_t>(x.shape[0]) / shrink, x.shape.subspan(1));
  const Array out(result.ptr());
  if (kKind == Kind::kAlltoall) call.count /= ranks(handle);
  return out.fits(x, x.count / shrink) ? run(handle, call, x, out) : nb::object();
}

nb::object send(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  const auto dest = number(given[kDest], std::nullopt, handle.context().size());
  const auto tag = number(given[kTag], 0, INT32_MAX);
  if (!x || !dest || !tag) return {};
  Send request(handle.context(), {0, *tag, *dest}, x.data, x.bytes(), true);
  request.datatype.dtype = x.dtype;
  handle.run(request, request.size);
  return nb::none();
}

nb::object recv(GroupHandle& handle, const Arguments& given) {
  const Array x(given[kX]);
  const auto source = number(given[kSource], kAny, handle.context().size());
  const auto tag = number(given[kTag], kAny, INT32_MAX);
  if (!x.writable() || !source || !tag || status_type == nullptr) return {};
  Receive request(handle.context(), {0, *tag, *source}, x.data, x.bytes());
  request.datatype.dtype = x.dtype;
  handle.run(request, request.capacity);
  nb::object status = nb::steal(status_type->tp_alloc(status_type, 3));
  if (!status.is_valid()) throw nb::python_error();
  PyTuple_SET_ITEM(status.ptr(), 0, nb::int_(request.from.rank).release().ptr());
  PyTuple_SET_ITEM(status.ptr(), 1, nb::int_(request.from.tag).release().ptr());
  PyTuple_SET_ITEM(status.ptr(), 2, nb::int_(request.size).release().ptr());
  return status;
}

}  // namespace

const NativeCall* find_native_call(std::string_view name) {
  static const NativeCall kCalls[] = {
      {"barrier", {}, 0, barrier},
      {"allreduce", {kX, kOp, kOut}, 2, elementwise<Kind::kAllreduce>},
      {"reduce", {kX, kRoot, kOp, kOut}, 3, elementwise<Kind::kReduce>},
      {"scan", {kX, kOp, kExclusive, kOut}, 2, elementwise<Kind::kScan>},
      {"broadcast", {kX, kRoot}, 2, broadcast},
      {"allgather", {kX, kOut}, 1, gather<Kind::kAllgather>},
      {"gather", {kX, kRoot, kOut}, 2, gather<Kind::kGather>},
      {"scatter", {kX, kRoot, kOut}, 2, scatter},
      {"reduce_scatter", {kX, kOp, kOut}, 2, divide<Kind::kReduceScatter>},
      {"alltoall", {kX, kOut}, 1, divide<Kind::kAlltoall>},
      {"send", {kX, kDest, kTag}, 3, send},
      {"recv", {kX, kSource, kTag}, 3, recv},
  };
  const auto* const found = std::ranges::find(kCalls, name, &NativeCall::name);
  return found == std::end(kCalls) ? nullptr : found;
}

void add_native_calls(nb::module_& module) {
  kernels = &best_kernels();
  std::ranges::transform(kOpNames, op_names.begin(), PyUnicode_InternFromString);
  dtype_by_number.fill(kOpaque);
  nb::list names;
  for (PyObject* const name : op_names) names.append(nb::handle(name));
  module.attr("OPS") = nb::tuple(names);
  module.def("set_dtype", [](size_t numpy_number, uint8_t dtype) {
    if (numpy_number < dtype_by_number.size()) dtype_by_number[numpy_number] = Dtype{dtype};
  });
  module.def("set_status_type", [](const nb::type_object& named_tuple) {
    status_type = reinterpret_cast<PyTypeObject*>(named_tuple.inc_ref().ptr());
  });
}

}  // namespace ringway::python
