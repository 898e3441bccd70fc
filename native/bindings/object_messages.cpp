// Sends and receives Python objects.
//
// An object travels as one message, for which the engine allocates the receiver's buffer. Only a
// blocking send has out-of-band buffers. They follow on kBufferChannel once a receive has matched
// that message. The receiver's engine fetches them by itself, so an `irecv_object` needs no help
// from its program to let the sender go on.
#include <algorithm>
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
  // A buffer makes the send wait for its receive, which a message up to the eager limit must not.
  const size_t smallest = std::max(kMinOutOfBand, handle.engine().config().eager_limit + 1);
  Pickled pickled = Pickled::dump(given[kObj], operation.blocking ? smallest : SIZE_MAX, tag);
  Send& first = operation.set_send(to, pickled.data.bytes.data(), pickled.data.bytes.size());
  operation.keep(std::move(pickled.data.owner));
  if (pickled.buffers.empty()) return;

  first.synchronous = to.rank != handle.context().rank;
  operation.run();
  revoke_on_error(handle, [&] {
    for (const OwnedMemory& buffer : pickled.buffers) {
      Operation send(handle);
      send.set_send({kBufferChannel, tag, to.rank}, buffer.bytes.data(), buffer.bytes.size());
      send.run();
    }
  });
}

void receive_object_buffers(const Operation& first, Pickled& pickled, int32_t source) {
  // A blocking call posts its receives before the buffers come. A non-blocking one is late, and
  // takes over the memory into which the engine has fetched them.
  if (first.blocking) pickled.allocate_buffers();
  const std::vector<size_t> sizes = pickled.buffer_sizes();
  const Address wanted{kBufferChannel, pickled.buffer_tag(), source};
  std::list<Operation> receives;
  for (size_t index = 0; index < sizes.size(); ++index) {
    std::byte* const memory = first.blocking ? pickled.buffers[index].bytes.data() : nullptr;
    Operation& receive = receives.emplace_back(first.handle);
    receive.set_receive(wanted, memory, sizes[index]).allocates = !first.blocking;
    receive.start();
  }
  for (Operation& receive : receives) {
    receive.run();
    auto& request = receive.as<Receive>();
    if (!request.allocates) continue;
    pickled.buffers.push_back(
        {array_of(std::move(request.allocated), request.size), {request.data, request.size}});
  }
}

template <bool kWithStatus>
nb::object received_object(Operation& done) {
  auto& request = done.as<Receive>();
  const Bytes data = std::move(request.allocated);
  Pickled pickled{.data = {{}, {data.get(), request.size}}};
  if (!pickled.buffer_sizes().empty()) {
    revoke_on_error(done.handle, [&] { receive_object_buffers(done, pickled, request.from.rank); });
  }
  if (!kWithStatus) return pickled.load();
  size_t bytes = request.size;
  for (const OwnedMemory& buffer : pickled.buffers) bytes += buffer.bytes.size();
  return nb::make_tuple(pickled.load(), make_status(request.from, bytes));
}

bool announces_buffers(Operation& done) {
  const auto& request = done.as<Receive>();
  const Pickled pickled{.data = {{}, {request.allocated.get(), request.size}}};
  return request.allocated && !pickled.buffer_sizes().empty();
}

void prepare_recv_object(Operation& operation, const Arguments& given) {
  const Address wanted = read_origin(operation, given, kObjectChannel);
  const bool with_status = read_flag(given, kStatus);
  operation.is_receive = true;
  if (wanted.rank != kNoRank) {
    operation.set_receive(wanted, nullptr, 0).allocates = true;
    operation.finish = with_status ? received_object<true> : received_object<false>;
    operation.has_more_messages = announces_buffers;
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
