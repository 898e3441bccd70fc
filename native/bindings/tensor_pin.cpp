#include "bindings/tensor_pin.hpp"

#include <unordered_map>
#include <utility>

namespace ringway::python {
namespace {

// The memory of one storage, which any number of calls may be using.
struct PinnedStorage {
  nb::object storage;
  nb::object owner;  // null if the storage could not be resized anyway
  nb::object address;
  size_t users = 0;
};

// PyTorch has one Python object for each storage, which is the key. The table is never destroyed,
// since that would happen after Python has shut down.
auto& pinned_storages = *new std::unordered_map<PyObject*, PinnedStorage>;

constinit Name data_ptr_of_storage("data_ptr");
constinit Name swap_data_ptr("_swap_data_ptr_");

// Makes a second storage for the same memory, which does not own it yet.
PinnedStorage prepare_pin(nb::object storage) {
  static constinit Imported construct("torch._C", "_construct_storage_from_data_pointer");
  static constinit Name resizable("resizable");
  static constinit Name device("device");
  static constinit Name nbytes("nbytes");
  PinnedStorage pinned;
  if (resizable.call(storage).is(Py_True)) {
    pinned.address = data_ptr_of_storage.call(storage);
    pinned.owner = construct(pinned.address, device.read(storage), nbytes.call(storage));
  }
  pinned.storage = std::move(storage);
  return pinned;
}

}  // namespace

bool is_tensor(PyObject* object) {
  static constinit Name torch("torch");
  static constinit Imported type("torch", "Tensor");
  static bool imported = false;
  imported = imported || PyDict_GetItem(PyImport_GetModuleDict(), torch.get()) != nullptr;
  return imported && PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.get()));
}

void TensorPin::add(PyObject* tensor) {
  static constinit Name untyped_storage("untyped_storage");
  const nb::object storage = untyped_storage.call(tensor);
  storages_.reserve(storages_.size() + 1);
  auto entry = pinned_storages.find(storage.ptr());
  if (entry == pinned_storages.end()) {
    // Making an object can run the garbage collector, and so another call may pin it first.
    PinnedStorage prepared = prepare_pin(storage);
    if (!pinned_storages.contains(storage.ptr()) && prepared.owner.is_valid()) {
      swap_data_ptr.call(storage, prepared.owner);
    }
    entry = pinned_storages.try_emplace(storage.ptr(), std::move(prepared)).first;
    ++entry->second.users;
  } else {
    ++entry->second.users;
  }
  storages_.push_back(storage.ptr());
}

void TensorPin::release() {
  while (!storages_.empty()) {
    const auto entry = pinned_storages.find(storages_.back());
    storages_.pop_back();
    PinnedStorage& pinned = entry->second;
    const bool swapped = pinned.owner.is_valid();
    const bool moved = swapped && !data_ptr_of_storage.call(pinned.storage).equal(pinned.address);
    moved_ |= moved;
    if (--pinned.users > 0) continue;
    // Freeing a storage can run Python code, so it leaves the table first.
    const auto removed = pinned_storages.extract(entry);
    if (swapped && !moved) swap_data_ptr.call(removed.mapped().storage, removed.mapped().owner);
  }
}

}  // namespace ringway::python
