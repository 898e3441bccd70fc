// All that the engine knows about moving bytes. native/tests/transport_test.cpp is the contract.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/frame.hpp"

namespace ringway {

// Names the transport's buffer that a payload lies in, until it is released.
using Lease = uint32_t;
inline constexpr Lease kNoLease = 0;  // the payload is valid only while it is being delivered

struct Payload {
  const std::byte* data;
  uint32_t length;
  Lease lease;
};

// A frame that still lies with the transport.
struct Glimpse {
  // Stands for whatever may be there, when only `poll` can tell. It is no frame of a collective.
  static constexpr Header kUnknown{.type = FrameType::kNote};

  const Header* header = nullptr;  // null if nothing has come
  const std::byte* payload = nullptr;
};

class Sink {
 public:
  // May send, but not poll.
  virtual void on_frame(Peer from, const Header& header, Payload payload) = 0;

 protected:
  ~Sink() = default;
};

enum class Sleeper : uint8_t { kNobody, kCaller, kBackground };

enum class Presence : uint8_t {
  kHere,
  kLeft,         // exited in good order
  kRaised,       // exited with an error, which its last words give
  kCrashed,      // ended without a word, as shared memory shows
  kFenced,       // dropped by a peer for its silence
  kUnreachable,  // no path to it works, and its last words say why
  kVanished,     // its port refuses connections, as after a crash or behind a firewall
};

// One way of reaching a peer, for people to read.
struct Path {
  std::string label;
  bool up = false;
  std::string why;     // if it is not
  double speed = 0;    // bytes per second
  uint64_t bytes = 0;  // sent since it came up
};

// Frames between two peers arrive once and in order. Nothing here blocks but `sleep`. The engine's
// lock is held for every call, except those marked otherwise.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whether frames to that peer stay within this host.
  [[nodiscard]] virtual bool is_near(Peer /*peer*/) const { return true; }
  // Whether shared memory shows that peer's crash, and `fence` stops it for certain. This holds
  // for every near peer, and also for one of this host whose frames go over TCP.
  [[nodiscard]] virtual bool shares_memory(Peer /*peer*/) const { return true; }
  // Far peers are connected on first use, or by `touch`. Until then nothing is known of them.
  [[nodiscard]] virtual bool in_touch(Peer /*peer*/) const { return true; }
  virtual void touch(Peer /*peer*/) {}
  // Where a far peer that has joined late listens.
  virtual void introduce(Peer /*peer*/, uint16_t /*port*/) {}
  [[nodiscard]] virtual std::vector<Path> paths(Peer /*peer*/) const { return {}; }

  // Room for one payload to all of `to`, or null if there is none now. The caller fills it, then
  // posts it to each of them, with nothing in between.
  virtual std::byte* reserve(std::span<const Peer> to, size_t length) = 0;
  // Like `reserve`, for an answer that is written over the payload that it answers, and so takes
  // over its lease. It may be null for any reason.
  virtual std::byte* reserve_in_place(Peer to, const Payload& payload) = 0;
  // Copies into that room, in whichever way gets it to the readers soonest.
  virtual void fill(std::byte* room, const std::byte* data, size_t length) = 0;
  virtual void post(Peer to, const Header& header) = 0;
  // Whether enough is on its way to `to` to keep it busy, so that bulk data had better wait.
  virtual bool congested(Peer to) = 0;
  // Sees that what was posted or released gets noticed. Cheap when there is nothing.
  virtual void flush() = 0;
  // Whether it has work of its own left, for which it must be polled again.
  [[nodiscard]] virtual bool busy() const = 0;

  // Delivers a bounded number of frames, and says whether anything happened.
  virtual bool poll(Sink& sink) = 0;
  virtual void release(Peer from, Lease lease) = 0;
  // Optional, and quicker than `poll`: shows the next frame from one peer, and leaves it there.
  virtual Glimpse peek(Peer /*from*/) { return {&Glimpse::kUnknown}; }
  // Removes and releases the frame that `peek` has just shown. Gives its header's credit.
  virtual uint16_t take(Peer /*from*/) { return 0; }
  // Every few milliseconds, with the seconds for which this process has run since the last time.
  virtual void tick(double /*elapsed*/) {}

  // Copies from a peer's memory. False if that is not possible, or the loan was withdrawn.
  virtual bool read(Peer from, const Loan& loan, size_t offset, std::span<std::byte> into) = 0;

  // Has the next event wake `who`. One that came before may not, so poll once more after this.
  virtual void declare(Sleeper who) = 0;
  // Without the lock. Returns early on `wake`, on a declared event, and on a signal.
  virtual void sleep(Sleeper who, std::chrono::nanoseconds limit) = 0;
  virtual void wake(Sleeper who) = 0;

  // Without the lock, from the background thread: first `attach`, then `beat` again and again.
  // If that thread ends before `leave`, peers see a crash.
  virtual void attach() = 0;
  virtual void beat() = 0;
  // Poll on until it is no longer busy, or frames may be lost.
  virtual void leave(Presence how, std::string_view last_words) = 0;

  // Once a peer is not here, all that it sent can be polled.
  virtual Presence presence(Peer peer) = 0;
  // A number that changes as long as the peer beats.
  virtual uint64_t pulse(Peer peer) = 0;
  virtual std::string last_words(Peer peer) = 0;
  virtual void fence(Peer peer) = 0;
  [[nodiscard]] virtual bool fenced() const = 0;
  // Takes back what a departed peer held. Frames to it vanish from now on.
  virtual void forget(Peer peer) = 0;
};

}  // namespace ringway
