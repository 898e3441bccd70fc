// Turns the arguments of a send, a receive or a probe into an Operation, or refuses them.
#include "bindings/messages.hpp"

#include "bindings/arrays.hpp"
#include "bindings/native_calls.hpp"

namespace ringway::python {
namespace {

// Copies `x` if it overlaps `output`.
void set_array_send(Operation& operation, const Array& x, Address to,
                    std::span<std::byte> output = {}) {
  if (to.rank == kNoRank) return;
  Send& request = operation.set_send(to, use_as_input(operation, x, output), x.bytes());
  request.datatype = datatype_of(operation, x);
}

// Returns the memory that the engine writes to.
std::span<std::byte> set_array_receive(Operation& operation, const Array& target, Address wanted) {
  operation.is_receive = true;
  if (wanted.rank == kNoRank) {
    operation.value = empty_status(wanted);
    return {};
  }
  // Raw bytes may end within an element, whose other bytes must then stay as they are.
  const std::span<std::byte> memory = use_as_output(operation, target, true);
  Receive& request = operation.set_receive(wanted, memory.data(), memory.size());
  request.datatype = datatype_of(operation, target);
  operation.finish = [](Operation& done) {
    return make_status(done.as<Receive>().from, done.as<Receive>().size);
  };
  return memory;
}

[[gnu::flatten]] void prepare_send(Operation& operation, const Arguments& given) {
  const Array x = view(given[kX], "x");
  set_array_send(operation, x, read_destination(operation, given, kArrayChannel));
}

[[gnu::flatten]] void prepare_recv(Operation& operation, const Arguments& given) {
  const Array x = writable_view(given[kX], "x");
  set_array_receive(operation, x, read_origin(operation, given, kArrayChannel));
}

[[gnu::flatten]] void prepare_sendrecv(Operation& receive, const Arguments& given) {
  Array x = view(given[kX], "x");
  const Array out = writable_view(given[kOut], "out");
  const Address to = read_destination(receive, given, kArrayChannel);
  const Address wanted =
      read_origin(receive, given, kArrayChannel, absent(given[kRecvTag]) ? kTag : kRecvTag);
  const std::span<std::byte> output = set_array_receive(receive, out, wanted);
  // The engine unpacks into `out` while it sends, and `out` may lie among the elements of `x`.
  if (!out.is_packed && x.is_packed) x = Array(checked(PyArray_NewCopy(x.get(), NPY_CORDER)));
  Operation send(receive.handle);
  set_array_send(send, x, to, output);
  Operation::run_both(send, receive);
}

void prepare_probe(Operation& operation, const Arguments& given) {
  GroupHandle& handle = operation.handle;
  const Channel channel = read_flag(given, kObjects) ? kObjectChannel : kArrayChannel;
  const Address wanted = read_origin(operation, given, channel);
  const bool waits = read_flag(given, kWait);
  if (wanted.rank == kNoRank) {
    operation.value = empty_status(wanted);
    return;
  }
  Probe probe(handle.context(), wanted);
  if (waits) {
    handle.run(probe, 0);
  } else if (!handle.engine().try_probe(probe)) {
    return;
  } else if (probe.fault) {
    if (probe.fault->info.cause == Cause::kLeft) return;  // the source has left, so there is none
    handle.finish(probe);
  }
  operation.value = make_status(probe.from, probe.size);
}

}  // namespace

Address read_destination(const Operation& operation, const Arguments& given, Channel channel) {
  return {channel, read_tag(given, kTag), read_peer(operation, given, kDest)};
}

Address read_origin(const Operation& operation, const Arguments& given, Channel channel,
                    Parameter tag) {
  return {channel, absent(given[tag]) ? kAny : read_tag(given, tag),
          read_peer(operation, given, kSource)};
}

[[gnu::noinline]] nb::object make_status(Address from, size_t bytes) {
  // A Status is immutable, and making and freeing one costs more than the receive's own checks. So
  // the recent ones are used again, as a loop receives the same kinds of message over and over.
  struct Recent {
    Address from;
    size_t bytes = 0;
    PyObject* status = nullptr;
  };
  static constinit std::array<Recent, 32> recents{};
  Recent& recent = recents[(static_cast<size_t>(from.rank) * 7 + static_cast<size_t>(from.tag)) %
                           recents.size()];
  if (recent.status != nullptr && recent.from.rank == from.rank && recent.from.tag == from.tag &&
      recent.bytes == bytes) {
    return nb::borrow(recent.status);
  }
  static constinit Imported named_tuple("ringway.comm.requests", "Status");
  auto* const type = reinterpret_cast<PyTypeObject*>(named_tuple.get());
  nb::object status = checked(type->tp_alloc(type, 3));
  PyTuple_SET_ITEM(status.ptr(), 0, checked(PyLong_FromLong(from.rank)).release().ptr());
  PyTuple_SET_ITEM(status.ptr(), 1, checked(PyLong_FromLong(from.tag)).release().ptr());
  PyTuple_SET_ITEM(status.ptr(), 2, checked(PyLong_FromSize_t(bytes)).release().ptr());
  Py_XDECREF(std::exchange(recent, {from, bytes, status.inc_ref().ptr()}).status);
  return status;
}

nb::object empty_status(Address wanted) {
  return make_status({.tag = wanted.tag == kAny ? 0 : wanted.tag, .rank = kNoRank}, 0);
}

std::span<const NativeCall> message_calls() {
  static constexpr NativeCall kCalls[] = {
      {"send", prepare_send},
      {"recv", prepare_recv},
      {"sendrecv", prepare_sendrecv},
      {"probe", prepare_probe},
  };
  return kCalls;
}

}  // namespace ringway::python
