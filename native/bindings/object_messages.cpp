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

// The Receive::next_message of a non-blocking call. It runs without the GIL.
std::optional<Address> next_buffer(const Receive& request) {
  const std::vector<AllocatedMessage>& earlier = request.earlier;
  const Pickled pickled{.data = {{},
                                 earlier.empty()
                                     ? std::span(request.data, request.size)
                                     : std::span(earlier[0].bytes.get(), earlier[0].size)}};
  if (earlier.size() == pickled.buffer_count()) return std::nullopt;
  return Address{kBufferChannel, pickled.buffer_tag(), request.from.rank};
}

template <bool kWithStatus>
nb::object received_object(Operation& done) {
  auto& request = done.as<Receive>();
  std::vector<AllocatedMessage> messages = std::move(request.earlier);
  AllocatedMessage last{request.from, std::move(request.allocated), request.size};
  const AllocatedMessage& first = messages.empty() ? last : messages[0];
  Pickled pickled{.data = {{}, {first.bytes.get(), first.size}}};
  if (!messages.empty()) {
    const auto add_buffer = [&](AllocatedMessage& message) {
      const std::span bytes(message.bytes.get(), message.size);
      pickled.buffers.push_back({array_of(std::move(message.bytes), message.size), bytes});
    };
    for (AllocatedMessage& message : std::span(messages).subspan(1)) add_buffer(message);
    add_buffer(last);
  } else if (pickled.buffer_count() > 0) {
    revoke_on_error(done.handle, [&] { receive_buffers(done.handle, pickled, first.from.rank); });
  }
  if (!kWithStatus) return pickled.load();
  size_t bytes = first.size;
  for (const OwnedMemory& buffer : pickled.buffers) bytes += buffer.bytes.size();
  return nb::make_tuple(pickled.load(), make_status(first.from, bytes));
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
