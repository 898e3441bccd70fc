// Non-blocking sockets, and the set that they are polled in.
#pragma once

#include <sys/epoll.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "engine/frame.hpp"
#include "tcp/setup.hpp"

namespace ringway::tcp {

// A forked child closes these at once. It would otherwise keep its dead parent's sockets open.
class Descriptor {
 public:
  Descriptor() = default;
  // Calls `open`, which gives a descriptor, or -1 and errno.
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

class Poller {
 public:
  static constexpr Peer kNobody = -1;  // the owner of listeners, and of strangers' connections

  struct Event {
    Peer owner;
    int descriptor;
  };

  Poller();
  void watch(int descriptor, Peer owner, uint32_t events, bool again);
  void unwatch(int descriptor);
  // Without waiting.
  std::span<const Event> ready();
  // It is readable when there are events.
  [[nodiscard]] int descriptor() const { return epoll_.number(); }

 private:
  Descriptor epoll_;
  std::array<Event, 32> events_{};
};

// A TCP connection. After a failure, `error` says why and all else does nothing.
class Socket {
 public:
  static constexpr int kClosed = -1;  // an `error`: the other end has closed it

  Socket(Poller& poller, Peer owner, const Candidate& candidate, uint16_t port);  // dials
  Socket(Poller& poller, Descriptor accepted);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  // These give the bytes moved, which may be none.
  size_t read(std::span<iovec> into);
  size_t write(std::span<iovec> from);
  // Whether the poller should report room to write, too.
  void want_room(bool wanted);
  void set_owner(Peer owner);

  [[nodiscard]] int number() const { return descriptor_.number(); }
  [[nodiscard]] int error() const { return error_; }
  // Bytes written that the other host has not acknowledged.
  [[nodiscard]] size_t unacknowledged() const;
  // The shortest that the kernel has seen, in seconds.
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
