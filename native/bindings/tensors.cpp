#include "bindings/tensors.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "bindings/arrays.hpp"
#include "bindings/tensor_pin.hpp"

namespace ringway::python::torch {
namespace {

constexpr const char* kBuffersModule = "ringway.torch.buffers";
// A larger copy releases the GIL.
constexpr size_t kCopyWithGil = size_t{256} << 10;

const ElementType& type_of(nb::handle tensor) {
  static constinit Name name_of_dtype("dtype");
  static constinit Imported describe("ringway.torch.dtypes", "describe");
  static auto& known = *new std::vector<const ElementType*>;
  const nb::object dtype = name_of_dtype.read(tensor);
  for (const ElementType* const type : known) {
    if (type->object == dtype.ptr()) return *type;
  }
  const auto [code, scale, itemsize, digest, name] =
      nb::cast<std::tuple<uint8_t, size_t, size_t, uint32_t, std::string>>(describe(dtype));
  return *known.emplace_back(
      new ElementType{dtype.inc_ref().ptr(), Dtype{code}, scale, itemsize, digest, name});
}

// The start of DLPack's DLPackExchangeAPI, in its major version 1.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* previous_version;
  void* unused_functions[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

// Reads a tensor's address, shape and strides at once, for less than one Python attribute costs.
// Returns false for a tensor that DLPack cannot describe, and for all if PyTorch is too old.
bool read_dlpack(nb::handle object, nb::dlpack::dltensor& tensor) {
  static constinit Imported capsule(kBuffersModule, "EXCHANGE_API");
  static const ExchangeApi* api = nullptr;
  if (api == nullptr) [[unlikely]] {
    if (capsule.get() == Py_None) return false;
    api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
    if (api == nullptr) throw nb::python_error();
  }
  if (api->major_version == 1 && api->describe(object.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

const ElementType& type_of(nb::handle tensor, nb::dlpack::dtype dtype) {
  static auto& known = *new std::vector<std::pair<nb::dlpack::dtype, const ElementType*>>;
  for (const auto& [key, type] : known) {
    if (key == dtype) return *type;
  }
  const ElementType& type = type_of(tensor);
  // DLPack describes the dtypes of less than a byte as if they had 8 bits.
  if (dtype.bits > 8) known.emplace_back(dtype, &type);
  return type;
}

// Fills in a tensor that is plain and not complex, or returns false.
bool read_common_case(Tensor& tensor) {
  static constinit Name is_neg("is_neg");
  nb::dlpack::dltensor read;
  if (!read_dlpack(tensor.object, read) || read.device.device_type != nb::device::cpu::value ||
      read.data == nullptr ||
      read.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex)) {
    return false;
  }
  int64_t count = 1;
  for (int32_t axis = read.ndim - 1; axis >= 0; --axis) {
    if (read.shape[axis] != 1 && read.strides[axis] != count) return false;
    count *= read.shape[axis];
  }
  tensor.type = &type_of(tensor.object, read.dtype);
  tensor.count = static_cast<size_t>(count);
  tensor.data = static_cast<std::byte*>(read.data) + read.byte_offset;
  tensor.is_plain = is_neg.call(tensor.object).is(Py_False);
  return true;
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
  static constinit Imported plain_address(kBuffersModule, "plain_address");
  if (!is_tensor(given.ptr())) {
    fail(PyExc_TypeError, "ringway takes tensors, not %s", Py_TYPE(given.ptr())->tp_name);
  }
  if (read_common_case(*this)) return;
  type = &type_of(given);
  count = nb::cast<size_t>(given.attr("numel")());
  const nb::object address = plain_address(given);
  is_plain = !address.is_none();
  data = address_of(address);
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
    use_in_place(tensors[0]);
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
    for (const Tensor& tensor : tensors) use_in_place(tensor);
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
      use_in_place(tensors[0]);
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

void Buffers::use_in_place(const Tensor& tensor) {
  if (!operation_.blocking && tensor.count > 0) in_place.push_back(tensor.object);
}

}  // namespace ringway::python::torch
