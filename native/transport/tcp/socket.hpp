// Thin wrappers of descriptors, epoll and non-blocking TCP sockets.
#pragma once

#include <sys/epoll.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "engine/frame.hpp"
#include "transport/tcp/setup.hpp"

namespace ringway::tcp {

// Owns a file descriptor. A forked child closes all of them at once, or it would keep the sockets
// of a dead parent open.
class Descriptor {
 public:
  Descriptor() = default;
  // Calls `open`, which returns a descriptor, or returns -1 and sets errno.
  template <class Open>
  static Descriptor from(const Open& open) {
    const NoForks hold;
    return Descriptor(open());
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  struct NoForks {
    NoForks();
    ~NoForks();
  };
  explicit Descriptor(int number);

  int number_ = -1;
};

// An epoll set in which each descriptor has a peer as its owner.
class Poller {
 public:
  static constexpr Peer kNobody = -1;  // the owner of listeners and unauthenticated connections

  struct Event {
    Peer owner;
    int descriptor;
  };

  Poller();
  // Adds a descriptor, or with `again` changes one that is in the set.
  void watch(int descriptor, Peer owner, uint32_t events, bool again);
  void unwatch(int descriptor);
  // Returns the ready descriptors, without waiting.
  std::span<const Event> ready();
  // A descriptor that is readable when there are events.
  [[nodiscard]] int descriptor() const { return epoll_.number(); }

 private:
  Descriptor epoll_;
  std::array<Event, 32> events_{};
};

// A non-blocking TCP connection. After a failure, `error` says why, and reads and writes do
// nothing.
class Socket {
 public:
  static constexpr int kClosed = -1;  // an `error`: the other end has closed it

  Socket(Poller& poller, Peer owner, const Candidate& candidate, uint16_t port);  // dials
  Socket(Poller& poller, Descriptor accepted);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  // Both return the number of bytes moved, which may be zero.
  size_t read(std::span<iovec> into);
  size_t write(std::span<iovec> from);
  // Sets whether the poller also reports room to write.
  void want_room(bool wanted);
  void set_owner(Peer owner);

  [[nodiscard]] int number() const { return descriptor_.number(); }
  [[nodiscard]] int error() const { return error_; }
  // Bytes written that the other host has not acknowledged.
  [[nodiscard]] size_t unacknowledged() const;
  // The most bytes that one packet carries.
  [[nodiscard]] size_t segment_size() const;
  // The shortest round trip time that the kernel has seen, in seconds.
  [[nodiscard]] double round_trip() const;

 private:
  void adopt();
  void connect(const Candidate& candidate, uint16_t port);
  size_t outcome(ssize_t result);

  Poller& poller_;
  Peer owner_;
  Descriptor descriptor_;
  bool wants_room_ = false;
  int error_ = 0;
};

}  // namespace ringway::tcp
