// Sends and receives Python objects.
//
// An object travels as one message, for which the engine allocates the receiver's buffer. Only a
// blocking send has out-of-band buffers, which follow as messages on kBufferChannel. For an
// `irecv_object` the engine receives those too, and the request is done only when all have come.
#include <list>

#include "bindings/arrays.hpp"
#include "bindings/messages.hpp"
#include "bindings/native_calls.hpp"
#include "bindings/pickles.hpp"

namespace ringway::python {
namespace {

void prepare_send_object(Operation& operation, const Arguments& given) {
  // This gives tags that keep different threads' buffers apart.
  static uint32_t objects_sent = 0;
  GroupHandle& handle = operation.handle;
  const Address to = read_destination(operation, given, kObjectChannel);
  if (to.rank == kNoRank) return;
  const auto tag = static_cast<int32_t>(objects_sent++ & INT32_MAX);
  Pickled pickled = Pickled::dump(given[kObj], operation.blocking ? kMinOutOfBand : SIZE_MAX, tag);
  operation.set_send(to, pickled.data.bytes.data(), pickled.data.bytes.size());
  operation.keep(std::move(pickled.data.owner));
  if (pickled.buffers.empty()) return;

  operation.run();
  revoke_on_error(handle, [&] {
    for (const OwnedMemory& buffer : pickled.buffers) {
      Operation send(handle);
      send.set_send({kBufferChannel, tag, to.rank}, buffer.bytes.data(), buffer.bytes.size());
      send.run();
    }
  });
}

// Receives the buffers of a blocking call, into memory that NumPy allocates.
void receive_buffers(GroupHandle& handle, Pickled& pickled, int32_t source) {
  pickled.allocate_buffers();
  const Address wanted{kBufferChannel, pickled.buffer_tag(), source};
  std::list<Operation> receives;
  for (const OwnedMemory& buffer : pickled.buffers) {
    Operation& receive = receives.emplace_back(handle);
    receive.set_receive(wanted, buffer.bytes.data(), buffer.bytes.size());
    receive.start();
  }
  for (Operation& receive : receives) receive.run();
}

// Returns a view of the object's data, which is the receive's first message.
Pickled data_of(const Receive& request) {
  if (request.earlier.empty()) return {.data = {{}, {request.data, request.size}}};
  return {.data = {{}, {request.earlier[0].bytes.get(), request.earlier[0].size}}};
}

// The Receive::next_message of a non-blocking call. It runs without the GIL.
std::optional<Address> next_buffer(const Receive& request) {
  const Pickled pickled = data_of(request);
  if (request.earlier.size() == pickled.buffer_count()) return std::nullopt;
  return Address{kBufferChannel, pickled.buffer_tag(), request.from.rank};
}

// Returns arrays that own the memory of the messages after the first.
nb::list take_buffers(Receive& request) {
  nb::list arrays;
  for (AllocatedMessage& message : std::span(request.earlier).subspan(1)) {
    arrays.append(array_of(std::move(message.bytes), message.size));
  }
  arrays.append(array_of(std::move(request.allocated), request.size));
  return arrays;
}

// The operation keeps the messages until they are unpickled, so this can run again after Ctrl-C.
template <bool kWithStatus>
nb::object received_object(Operation& done) {
  auto& request = done.as<Receive>();
  const Address from = request.earlier.empty() ? request.from : request.earlier[0].from;
  Pickled pickled = data_of(request);
  if (!request.earlier.empty()) {
    if (!done.value.is_valid()) done.value = take_buffers(request);
    for (const nb::handle array : done.value) {
      pickled.buffers.push_back({nb::borrow(array), {address_of(array), nb::len(array)}});
    }
  } else if (pickled.buffer_count() > 0) {
    revoke_on_error(done.handle, [&] { receive_buffers(done.handle, pickled, from.rank); });
  }
  nb::object result = pickled.load();
  if (kWithStatus) {
    size_t bytes = pickled.data.bytes.size();
    for (const OwnedMemory& buffer : pickled.buffers) bytes += buffer.bytes.size();
    result = nb::make_tuple(result, make_status(from, bytes));
  }
  request.earlier.clear();
  request.allocated.reset();
  done.value.reset();
  return result;
}

void prepare_recv_object(Operation& operation, const Arguments& given) {
  const Address wanted = read_origin(operation, given, kObjectChannel);
  const bool with_status = read_flag(given, kStatus);
  operation.is_receive = true;
  if (wanted.rank != kNoRank) {
    Receive& request = operation.set_receive(wanted, nullptr, 0);
    request.allocates = true;
    if (!operation.blocking) request.next_message = next_buffer;
    operation.finish = with_status ? received_object<true> : received_object<false>;
  } else if (with_status) {
    operation.value = nb::make_tuple(nb::none(), empty_status(wanted));
  }
}

}  // namespace

std::span<const NativeCall> object_message_calls() {
  static constexpr NativeCall kCalls[] = {
      {"send_object", prepare_send_object},
      {"recv_object", prepare_recv_object},
  };
  return kCalls;
}

}  // namespace ringway::python
