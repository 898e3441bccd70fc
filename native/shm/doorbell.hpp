// Wakes a sleeping thread of another process.
//
// It is a datagram socket with an abstract name. Unlike a futex it can be polled along with other
// sockets, and unlike an eventfd it can be rung without holding a descriptor for every peer. A
// ring carries no data, so one from a stranger does no harm.
#pragma once

#include <chrono>

#include "shm/seat.hpp"

namespace ringway::shm {

class Doorbell {
 public:
  // Writes its name to `name`.
  explicit Doorbell(BellName& name);
  ~Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;

  void ring(const BellName& other) const;
  // Until this bell is rung, `also` is readable, a signal comes or `limit` has passed.
  void sleep(std::chrono::nanoseconds limit, int also) const;

 private:
  int socket_;
};

}  // namespace ringway::shm
