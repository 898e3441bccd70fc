#include "bindings/pickles.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "bindings/arrays.hpp"

namespace ringway::python {
namespace {

// The sizes of the buffers follow it.
struct PickleHeader {
  uint32_t odd : 1 = 1;  // a pickle starts with an even byte
  uint32_t tag : 31 = 0;
  uint32_t buffers = 0;

  [[nodiscard]] size_t bytes() const { return sizeof(PickleHeader) + buffers * sizeof(size_t); }
};

// Collects the buffers of the object that this thread is pickling.
struct BufferCollector {
  static thread_local BufferCollector* current;

  BufferCollector(std::vector<OwnedMemory>& buffers, size_t smallest)
      : buffers(buffers), smallest(smallest), outer(std::exchange(current, this)) {}
  BufferCollector(const BufferCollector&) = delete;
  BufferCollector& operator=(const BufferCollector&) = delete;
  ~BufferCollector() { current = outer; }

  std::vector<OwnedMemory>& buffers;
  size_t smallest;
  BufferCollector* outer;
};
thread_local BufferCollector* BufferCollector::current = nullptr;

// The pickler's buffer_callback. Returns whether the buffer stays in the pickle.
PyObject* collect_buffer(PyObject* /*self*/, PyObject* pickle_buffer) {
  return to_python([&] {
    nb::object memory = checked(PyMemoryView_FromObject(pickle_buffer));
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(memory.ptr());
    const std::span bytes(static_cast<std::byte*>(buffer.buf), static_cast<size_t>(buffer.len));
    BufferCollector& collector = *BufferCollector::current;
    if (bytes.size() < collector.smallest) return nb::bool_(true);
    collector.buffers.push_back({std::move(memory), bytes});
    return nb::bool_(false);
  });
}

// Returns null after an error.
PyObject* call_dumps(Imported& dumps, PyObject* object) {
  static PyMethodDef definition{"collect_buffer", collect_buffer, METH_O, nullptr};
  static PyObject* const kCallback = PyCFunction_New(&definition, nullptr);
  static PyObject* const kProtocol = PyLong_FromLong(5);
  static PyObject* const kKeywords =
      Py_BuildValue("(N)", PyUnicode_InternFromString("buffer_callback"));
  PyObject* const arguments[] = {object, kProtocol, kCallback};
  return run_python([&] { return PyObject_Vectorcall(dumps.get(), arguments, 2, kKeywords); });
}

// Whether the pickler has failed on an object that cannot be imported by name, like a lambda.
bool needs_cloudpickle() {
  static constinit Imported pickling_error("pickle", "PicklingError");
  nb::python_error error;
  if (error.matches(pickling_error.get()) || error.matches(PyExc_AttributeError)) return true;
  error.restore();
  return false;
}

PickleHeader header_of(std::span<const std::byte> data) {
  PickleHeader header;
  if ((data[0] & std::byte{1}) != std::byte{0}) std::memcpy(&header, data.data(), sizeof header);
  return header;
}

}  // namespace

OwnedMemory OwnedMemory::allocate(size_t size) {
  const auto length = static_cast<npy_intp>(size);
  const nb::object array = checked(PyArray_SimpleNew(1, &length, NPY_UINT8));
  return {array, {address_of(array), size}};
}

Pickled Pickled::dump(PyObject* object, size_t out_of_band, int32_t tag) {
  static constinit Imported dumps("pickle", "dumps");
  static constinit Imported dumps_by_value("cloudpickle", "dumps");
  Pickled pickled;
  const BufferCollector collector(pickled.buffers, out_of_band);
  PyObject* made = call_dumps(dumps, object);
  if (made == nullptr && needs_cloudpickle()) {
    pickled.buffers.clear();
    made = call_dumps(dumps_by_value, object);
  }
  nb::object pickle = checked(made);
  const std::span body(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(made)),
                       static_cast<size_t>(PyBytes_GET_SIZE(made)));
  if (pickled.buffers.empty()) {
    pickled.data = {std::move(pickle), body};
    return pickled;
  }
  const PickleHeader header{.tag = static_cast<uint32_t>(tag) & INT32_MAX,
                            .buffers = static_cast<uint32_t>(pickled.buffers.size())};
  pickled.data = OwnedMemory::allocate(header.bytes() + body.size());
  std::byte* next = pickled.data.bytes.data();
  const auto append = [&](const auto& value) {
    next = std::ranges::copy(std::as_bytes(std::span(&value, 1)), next).out;
  };
  append(header);
  for (const OwnedMemory& buffer : pickled.buffers) append(buffer.bytes.size());
  std::ranges::copy(body, next);
  return pickled;
}

int32_t Pickled::buffer_tag() const { return static_cast<int32_t>(header_of(data.bytes).tag); }

size_t Pickled::buffer_count() const { return header_of(data.bytes).buffers; }

std::vector<size_t> Pickled::buffer_sizes() const {
  std::vector<size_t> sizes(buffer_count());
  if (!sizes.empty()) {
    std::memcpy(sizes.data(), &data.bytes[sizeof(PickleHeader)], sizes.size() * sizeof(size_t));
  }
  return sizes;
}

void Pickled::allocate_buffers() {
  for (const size_t size : buffer_sizes()) buffers.push_back(OwnedMemory::allocate(size));
}

nb::object Pickled::load() const {
  static constinit Imported loads("pickle", "loads");
  const auto body = data.bytes.subspan(buffers.empty() ? 0 : header_of(data.bytes).bytes());
  char* const start = reinterpret_cast<char*>(body.data());
  // Copying a small pickle costs less than making a memoryview.
  const nb::object pickle =
      checked(body.size() < 1024 ? PyBytes_FromStringAndSize(start, std::ssize(body))
                                 : PyMemoryView_FromMemory(start, std::ssize(body), PyBUF_READ));
  if (buffers.empty())
    return checked(run_python([&] { return PyObject_CallOneArg(loads.get(), pickle.ptr()); }));
  nb::list owners;
  for (const OwnedMemory& buffer : buffers) owners.append(buffer.owner);
  return loads(pickle, nb::arg("buffers") = owners);
}

}  // namespace ringway::python
