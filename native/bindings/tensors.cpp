#include "bindings/tensors.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <tuple>

#include "bindings/arrays.hpp"
#include "bindings/tensor_pin.hpp"

namespace ringway::python::torch {
namespace {

constexpr const char* kBuffersModule = "ringway.torch.buffers";
// A larger copy releases the GIL.
constexpr size_t kCopyWithGil = size_t{256} << 10;

const ElementType& type_of(PyObject* dtype) {
  static constinit Imported describe("ringway.torch.dtypes", "describe");
  static auto& known = *new std::vector<const ElementType*>;
  for (const ElementType* const type : known) {
    if (type->object == dtype) return *type;
  }
  const auto [code, scale, itemsize, digest, name] =
      nb::cast<std::tuple<uint8_t, size_t, size_t, uint32_t, std::string>>(
          describe(nb::handle(dtype)));
  return *known.emplace_back(
      new ElementType{Py_NewRef(dtype), Dtype{code}, scale, itemsize, digest, name});
}

// Returns the address of a plain tensor, and nothing for any other.
std::optional<std::byte*> plain_address(const Tensor& tensor) {
  static constinit Name is_cpu("is_cpu");
  static constinit Name is_contiguous("is_contiguous");
  static constinit Name is_neg("is_neg");
  static constinit Name is_conj("is_conj");
  static constinit Name is_quantized("is_quantized");
  static constinit Name data_ptr("data_ptr");
  const nb::handle object = tensor.object;
  const Dtype dtype = tensor.type->dtype;
  try {
    if (!is_cpu.read(object).is(Py_True) || !is_contiguous.call(object).is(Py_True) ||
        is_neg.call(object).is(Py_True)) {
      return std::nullopt;
    }
    if ((dtype == Dtype::kComplex64 || dtype == Dtype::kComplex128 || dtype == kOpaque) &&
        (is_conj.call(object).is(Py_True) || is_quantized.read(object).is(Py_True))) {
      return std::nullopt;
    }
    auto* const data = static_cast<std::byte*>(PyLong_AsVoidPtr(data_ptr.call(object).ptr()));
    // The address is 0 in a subclass that wraps other tensors.
    return data != nullptr || tensor.count == 0 ? std::optional(data) : std::nullopt;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return std::nullopt;  // a sparse tensor has no strides and no address
  }
}

size_t total_bytes(Tensors tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

// Even a new tensor has no memory under a mode such as FakeTensorMode.
std::byte* address_of_copy(const nb::object& given) {
  const Tensor copy(given);
  if (!copy.is_plain) fail(PyExc_TypeError, "ringway takes only tensors that have memory");
  return copy.data;
}

bool all_plain(Tensors tensors) { return std::ranges::all_of(tensors, &Tensor::is_plain); }

}  // namespace

Tensor::Tensor(nb::handle given) : object(nb::borrow(given)) {
  static constinit Name dtype("dtype");
  static constinit Name numel("numel");
  if (!is_tensor(given.ptr())) {
    fail(PyExc_TypeError, "ringway takes tensors, not %s", Py_TYPE(given.ptr())->tp_name);
  }
  type = &type_of(dtype.read(given).ptr());
  count = nb::cast<size_t>(numel.call(given));
  const std::optional<std::byte*> address = plain_address(*this);
  is_plain = address.has_value();
  data = address.value_or(nullptr);
}

Tensor read_one(nb::handle given) {
  if (!PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr())) return Tensor(given);
  if (const Py_ssize_t length = PySequence_Fast_GET_SIZE(given.ptr()); length != 1) {
    fail(PyExc_ValueError, "ringway takes one tensor per rank, not a list of %zd", length);
  }
  return Tensor(PySequence_Fast_GET_ITEM(given.ptr(), 0));
}

std::vector<Tensor> read_whole(nb::handle given, size_t ranks) {
  std::vector<Tensor> tensors;
  if (is_tensor(given.ptr())) {
    tensors.emplace_back(given);
    return tensors;
  }
  tensors.reserve(ranks);
  for (const nb::handle tensor : given) tensors.emplace_back(tensor);
  if (tensors.size() != ranks) {
    fail(PyExc_ValueError, "the list has %zu entries for %zu ranks", tensors.size(), ranks);
  }
  return tensors;
}

nb::list as_list(Tensors tensors) {
  auto list = nb::steal<nb::list>(checked(PyList_New(std::ssize(tensors))).release());
  Py_ssize_t index = 0;
  for (const Tensor& tensor : tensors) {
    PyList_SET_ITEM(list.ptr(), index++, tensor.object.inc_ref().ptr());
  }
  return list;
}

const ElementType& common_type(Tensors first, Tensors second) {
  const ElementType& type = *first[0].type;
  for (const Tensors tensors : {first, second}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.type->object == type.object) continue;
      fail(PyExc_TypeError, "the tensors of a call must have one dtype, not %S and %S", type.object,
           tensor.type->object);
    }
  }
  return type;
}

std::span<std::byte> Buffers::use_as_output(Tensors tensors, bool keep) {
  static constinit Imported staging(kBuffersModule, "staging");
  const size_t bytes = total_bytes(tensors);
  if (tensors.size() == 1 && tensors[0].is_plain) [[likely]] {
    use_in_place(tensors[0].object);
    return {tensors[0].data, bytes};
  }
  std::byte* memory = nullptr;
  std::vector<StridedView> views;
  if (all_plain(tensors) && !keep) {
    memory = allocate(bytes);
    views.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      const size_t size = tensor.type->itemsize;
      if (tensor.count == 0) continue;
      views.push_back(
          {tensor.data, size, {{tensor.count, static_cast<ptrdiff_t>(size)}}, {{0, size, 1}}});
    }
  } else {
    const nb::object staged = staging(as_list(tensors), keep);
    operation_.keep(staged);
    memory = address_of_copy(staged.attr("memory"));
    views = read_views(staged.attr("views"));
    if (nb::object copy = staged.attr("deliver"); !copy.is_none()) deliver = std::move(copy);
  }
  if (!views.empty()) {
    operation_.unpack(memory, std::move(views));
    for (const Tensor& tensor : tensors) {
      if (tensor.count > 0) use_in_place(tensor.object);
    }
  }
  return {memory, bytes};
}

std::byte* Buffers::use_as_input(Tensors tensors, std::span<std::byte> output,
                                 std::optional<size_t> allowed_at) {
  static constinit Imported packed(kBuffersModule, "packed");
  if (!all_plain(tensors)) [[unlikely]] {
    const nb::object copy = packed(as_list(tensors));
    operation_.keep(copy);
    return address_of_copy(copy);
  }
  const size_t bytes = total_bytes(tensors);
  std::byte* const data = tensors[0].data;
  if (tensors.size() == 1) [[likely]] {
    const bool overlaps = data < output.data() + output.size() && output.data() < data + bytes;
    if (!overlaps || (allowed_at && data == output.data() + *allowed_at)) {
      use_in_place(tensors[0].object);
      return data;
    }
  }
  std::byte* const memory = allocate(bytes);
  const WithoutGil gil(bytes > kCopyWithGil);
  std::byte* next = memory;
  for (const Tensor& tensor : tensors) next = std::copy_n(tensor.data, tensor.bytes(), next);
  return memory;
}

// Returns memory that lives as long as the operation.
std::byte* Buffers::allocate(size_t bytes) {
  const nb::object memory =
      checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bytes)));
  operation_.keep(memory);
  return reinterpret_cast<std::byte*>(PyBytes_AS_STRING(memory.ptr()));
}

void Buffers::use_in_place(const nb::object& tensor) {
  if (!operation_.blocking) in_place.push_back(tensor);
}

}  // namespace ringway::python::torch
