// Tag matching: one group's receives that have no message, and messages that have no receive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "engine/frame.hpp"
#include "engine/request.hpp"

namespace ringway {

inline constexpr int32_t kAny = -1;

struct Address {
  uint8_t channel = 0;  // keeps arrays and objects apart
  int32_t tag = 0;      // or kAny, in a receive
  int32_t rank = 0;     // or kAny, in a receive
};

// What the elements of a message, or of a receive's buffer, are.
struct Datatype {
  static constexpr Dtype kRawBytes = Dtype::kUint8;

  Dtype dtype = kRawBytes;
  std::string_view name;  // only of an opaque dtype

  [[nodiscard]] bool matches(const Datatype& other) const {
    if (dtype == other.dtype) return dtype != kOpaque || name == other.name;
    return dtype == kRawBytes || other.dtype == kRawBytes;
  }
};

struct Send final : Request {
  Send(Context& context, Address to, const std::byte* data, size_t size, bool blocking)
      : Request(Type::kSend, context), to(to), data(data), size(size), blocking(blocking) {}

  const Address to;
  const std::byte* const data;
  const size_t size;
  const bool blocking;  // whether its caller waits for it
  Datatype datatype;
  uint64_t id = 0;  // given when the envelope leaves; also the guard of its loan
  size_t sent = 0;
};

struct Receive final : Request {
  Receive(Context& context, Address wanted, std::byte* data, size_t capacity)
      : Request(Type::kReceive, context), wanted(wanted), data(data), capacity(capacity) {}

  const Address wanted;
  std::byte* data;
  size_t capacity;
  Datatype datatype;
  bool exact = false;      // the message must fill the buffer
  bool allocates = false;  // has no buffer: the message ends up in `allocated`
  Bytes allocated;
  bool matched = false;
  Address from;  // of the message, as is `size`
  size_t size = 0;

  // Why the receive cannot take such a message, if it cannot. An empty message has no dtype.
  [[nodiscard]] std::optional<Cause> objection(size_t bytes, const Datatype& sent) const {
    if (allocates) return std::nullopt;
    if (bytes > 0 && !datatype.matches(sent)) return Cause::kWrongDtype;
    if (bytes > capacity) return Cause::kTooLong;
    if (exact && bytes < capacity) return Cause::kTooShort;
    return std::nullopt;
  }
};

// A message whose envelope has come.
struct Arrival {
  Context* context = nullptr;
  Address from;
  Peer peer = 0;
  Envelope envelope{};
  Dtype dtype = Datatype::kRawBytes;
  std::string dtype_name;  // only of an opaque dtype
  uint64_t order = 0;
  bool eager = false;    // it counts against its sender's allowance
  bool offered = false;  // its payload has not been asked for
  Loan loan{};
  size_t received = 0;
  Bytes stash;  // for the payload, until there is a receive
  Receive* receive = nullptr;

  [[nodiscard]] std::byte* destination() const {
    return (receive != nullptr ? receive->data : stash.get()) + received;
  }
  // Counts so many more bytes as written to the destination.
  void add(size_t bytes) {
    received += bytes;
    if (receive != nullptr && receive->unpacker != nullptr) receive->unpacker->copy_up_to(received);
  }
};
using ArrivalPtr = std::shared_ptr<Arrival>;

class Mailbox {
 public:
  void post(Receive& receive) { posted_.push_back(&receive); }
  void withdraw(Receive& receive);
  [[nodiscard]] const std::deque<Receive*>& posted() const { return posted_; }
  // Takes out the oldest receive that matches.
  Receive* match(const Address& from);

  void add(const ArrivalPtr& arrival);
  void remove(const Arrival& arrival);
  // The oldest message that matches, or null.
  [[nodiscard]] ArrivalPtr find(const Address& wanted) const;
  std::vector<ArrivalPtr> take_all();

 private:
  // Channel, tag, source, order. Each message is filed under its tag and under kAny, so that no
  // search has to walk through a flood of others.
  using Key = std::tuple<uint8_t, int32_t, int32_t, uint64_t>;

  std::deque<Receive*> posted_;
  std::map<Key, ArrivalPtr> unexpected_;
  uint64_t arrivals_ = 0;
};

}  // namespace ringway
