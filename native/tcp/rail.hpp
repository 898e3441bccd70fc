// One confirmed connection to a peer: what waits to be written to it, and how fast it is.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>

#include "tcp/parser.hpp"
#include "tcp/sequence.hpp"
#include "tcp/socket.hpp"

namespace ringway::tcp {

class Rail {
 public:
  Rail(std::unique_ptr<Socket> socket, Incoming& incoming, Outgoing& outgoing, double speed);

  void queue(const Piece& piece, Buffer payload);
  // Both say whether bytes moved.
  bool write();
  bool read();

  // Looks at how much has got through, which updates `backlog` and `speed`.
  void measure(std::chrono::steady_clock::time_point now);

  [[nodiscard]] bool broken() const { return socket->error() != 0 || garbled_; }
  [[nodiscard]] bool has_queue() const { return !queue_.empty(); }
  [[nodiscard]] bool busy() const;

  const std::unique_ptr<Socket> socket;
  double speed;         // bytes per second
  size_t backlog = 0;   // bytes queued that had not got through
  double round_trip;    // seconds, as are the next two
  double unheard = 0;   // since the last read
  double unspoken = 0;  // since the last piece was queued
  uint64_t queued = 0;  // bytes ever

 private:
  struct Queued {
    Piece piece;
    Buffer payload;
  };

  Parser parser_;
  bool garbled_ = false;
  std::deque<Queued> queue_;
  size_t begun_ = 0;  // bytes of the first in the queue that have been written
  uint64_t written_ = 0;

  // As of the last measurement:
  std::chrono::steady_clock::time_point measured_at_;
  uint64_t was_queued_ = 0;
  uint64_t was_through_ = 0;
  // Since the speed was last updated, while it was busy:
  double busy_seconds_ = 0;
  double busy_bytes_ = 0;
  bool measured_ = false;
};

}  // namespace ringway::tcp
