// RequestObject is ringway.Request: the Operation of a non-blocking call, as the program holds it.
//
// C++ code starts a call from raw addresses like this:
//
//   nb::object request = RequestObject::make(handle);
//   Operation& operation = RequestObject::of(request).operation;
//   operation.set_collective(call, input, output);  // or set_send, or set_receive
//   operation.keep(owner_of_the_memory);
//   RequestObject::of(request).start();
//
// The GIL guards every field.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "bindings/interpreter.hpp"
#include "bindings/operation.hpp"
#include "bindings/tensor_pin.hpp"

namespace ringway::python {

class RequestObject {
 public:
  // Returns a request whose operation is still to be set up.
  static nb::object make(GroupHandle& handle);
  static bool is_request(nb::handle object);
  static RequestObject& of(nb::handle request);

  RequestObject(GroupHandle& handle, PyObject* self) : operation(handle, false), self_(self) {}

  // Starts the operation. Until it ends, the group keeps the request alive, and those of `buffers`
  // that are PyTorch tensors are pinned. Null entries are ignored.
  void start(std::span<PyObject* const> buffers = {});
  // Pins a further tensor of a started request, until that ends.
  void pin(PyObject* tensor) { pin_.add(tensor); }
  // Returns the call's result, or raises its error.
  nb::object wait(std::optional<double> timeout);
  bool done();
  bool cancel();
  // Returns whether the engine has finished with the call's buffers, and if so unpins them.
  bool poll();
  int traverse(visitproc visit, void* arg) const;

  // Forgets the group's requests that have ended, and returns the number of those that remain.
  static size_t release_finished(GroupHandle& handle);

  Operation operation;

 private:
  static constexpr size_t kNotPending = SIZE_MAX;

  void finish();
  // Removes the request from the group's pending ones, and returns the group's reference to it.
  nb::object leave_pending();

  PyObject* const self_;
  size_t position_ = kNotPending;  // in the group's pending requests
  TensorPin pin_;
  // `finish` sets one of the next two, unless it is interrupted.
  nb::object result_;
  nb::object error_;
  unsigned long finishing_thread_ = 0;
};

// Checks the argument `timeout` of a wait. None gives nothing.
std::optional<double> read_timeout(PyObject* given);

// Adds Request to the module.
void add_requests(nb::module_& module);

}  // namespace ringway::python
