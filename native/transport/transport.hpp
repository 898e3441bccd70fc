// Transport is the interface through which the engine moves frames, sleeps, and learns whether
// peers are alive.
//
// shm::ShmTransport implements it for one host, and Router for several. To send, the engine
// reserves room, fills it and posts it. To receive, it polls, and later releases each payload.
// native/tests/transport_test.cpp is the conformance suite.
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

// Identifies the transport's buffer that holds a payload, until the payload is released.
using Lease = uint32_t;
inline constexpr Lease kNoLease = 0;  // the payload is valid only while it is being delivered

struct Payload {
  const std::byte* data;
  uint32_t length;
  Lease lease;
};

// A view of a frame that is still in the transport's buffer.
struct FrameView {
  // The header that `peek` returns when only `poll` can tell what has arrived. It never matches a
  // frame of a collective.
  static constexpr Header kUnknown{.type = FrameType::kMembership};

  const Header* header = nullptr;  // null if nothing has arrived
  const std::byte* payload = nullptr;
};

// Receives the frames that `Transport::poll` delivers.
class FrameHandler {
 public:
  // The handler may send, but must not poll.
  virtual void on_frame(Peer from, const Header& header, Payload payload) = 0;

 protected:
  ~FrameHandler() = default;
};

// The thread of a process that sleeps, and that an event should wake.
enum class Waiter : uint8_t { kNobody, kCaller, kBackground };

enum class PeerState : uint8_t {
  kAlive,
  kLeft,               // exited normally
  kRaised,             // exited with an error, which its exit reason gives
  kCrashed,            // ended without notice, as shared memory shows
  kFenced,             // dropped from the job by a peer, because it was silent
  kUnreachable,        // no path to it works, and its exit reason says why
  kConnectionRefused,  // its port refuses connections, as after a crash or behind a firewall
};

// One network path to a peer, for diagnostics.
struct Path {
  std::string label;
  bool up = false;
  std::string why;     // why the path is not up
  double speed = 0;    // bytes per second
  uint64_t bytes = 0;  // sent since it came up
};

// Frames between two peers arrive once and in order. Only `sleep` blocks. The engine's lock is held
// for every call, unless a comment says otherwise.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whether frames to that peer go through shared memory.
  [[nodiscard]] virtual bool is_local(Peer /*peer*/) const { return true; }
  // Whether shared memory shows that peer's crash, and `fence` stops it for certain. This holds for
  // every local peer, and also for a peer on this host whose frames go over TCP.
  [[nodiscard]] virtual bool shares_memory(Peer /*peer*/) const { return true; }
  // Remote peers are connected on first use, or by `connect`. Until then their state is unknown.
  [[nodiscard]] virtual bool connected(Peer /*peer*/) const { return true; }
  virtual void connect(Peer /*peer*/) {}
  // Sets the port of a remote peer that has joined late.
  virtual void set_port(Peer /*peer*/, uint16_t /*port*/) {}
  [[nodiscard]] virtual std::vector<Path> paths(Peer /*peer*/) const { return {}; }

  // Returns room for one payload to all of `to`, or null if there is none now. The caller fills it
  // and then posts it to each of them, with no other call in between.
  virtual std::byte* reserve(std::span<const Peer> to, size_t length) = 0;
  // Like `reserve`, for a reply that overwrites the received `payload` and takes over its lease. It
  // may return null for any reason.
  virtual std::byte* reserve_in_place(Peer to, const Payload& payload) = 0;
  // Copies data into reserved room, in the way that gets it to the readers soonest.
  virtual void fill(std::byte* room, const std::byte* data, size_t length) = 0;
  virtual void post(Peer to, const Header& header) = 0;
  // Whether enough data is in flight to `to` to keep it busy, so that bulk data should wait.
  virtual bool congested(Peer to) = 0;
  // Makes sure that peers notice what was posted or released. It is cheap when there is nothing.
  virtual void flush() = 0;
  // Whether the transport has work of its own left, and must be polled again.
  [[nodiscard]] virtual bool busy() const = 0;

  // Delivers a bounded number of frames, and returns whether anything happened.
  virtual bool poll(FrameHandler& handler) = 0;
  virtual void release(Peer from, Lease lease) = 0;
  // Shows the next frame from one peer without removing it. This is optional, and faster than
  // `poll`.
  virtual FrameView peek(Peer /*from*/) { return {&FrameView::kUnknown}; }
  // Removes and releases the frame that `peek` has just shown. Returns the credit in its header.
  virtual uint16_t take(Peer /*from*/) { return 0; }
  // Runs timers. It is called every few milliseconds, with the seconds for which this process has
  // run since the last call.
  virtual void tick(double /*elapsed*/) {}

  // Copies from a peer's memory. Returns false if that is not possible, or if the peer has
  // invalidated the buffer.
  virtual bool read(Peer from, const RemoteBuffer& remote_buffer, size_t offset,
                    std::span<std::byte> into) = 0;

  // Makes the next event wake `who`. An event that came earlier may not, so poll once more after
  // this call.
  virtual void arm_wakeup(Waiter who) = 0;
  // Sleeps for up to `limit`, and is called without the lock. It returns early on `wake`, on a
  // signal, and on an event after `arm_wakeup`.
  virtual void sleep(Waiter who, std::chrono::nanoseconds limit) = 0;
  virtual void wake(Waiter who) = 0;

  // A rank may leave requests pending with no wake-up armed, as long as no local peer needs it.
  // None of the next four makes a system call, except to wake such a rank.
  //
  // Lets a peer's `demand_progress` wake the background thread, until `resume_progress`. Returns
  // false, and does nothing, if a peer demands progress already.
  virtual bool defer_progress() = 0;
  virtual void resume_progress() = 0;
  // Keeps a local peer from deferring progress, until `end_demands`. A remote peer is not told.
  virtual void demand_progress(Peer from) = 0;
  virtual void end_demands() = 0;

  // The background thread calls `attach` once and then `heartbeat` at intervals, both without the
  // lock. If that thread ends before `leave`, peers see a crash.
  virtual void attach() = 0;
  virtual void heartbeat() = 0;
  // Tells the peers that this process exits. Keep polling until the transport is no longer busy, or
  // frames may be lost.
  virtual void leave(PeerState how, std::string_view exit_reason) = 0;

  // Once a peer's state is not kAlive, everything that it sent can be polled.
  virtual PeerState state(Peer peer) = 0;
  // A number that keeps changing while the peer sends heartbeats.
  virtual uint64_t heartbeat_count(Peer peer) = 0;
  virtual std::string exit_reason(Peer peer) = 0;
  // Drops a peer from the job. `fenced` returns whether a peer has done so to this process.
  virtual void fence(Peer peer) = 0;
  [[nodiscard]] virtual bool fenced() const = 0;
  // Reclaims the buffers that a departed peer held. Frames to that peer are discarded from now on.
  virtual void forget(Peer peer) = 0;
};

}  // namespace ringway
