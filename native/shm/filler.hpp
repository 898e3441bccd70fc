// Chooses how to write into a buffer that a peer read last.
//
// Ordinary stores must first take each line out of that peer's cache. Between cores that share a
// cache that is quick. Between dies or sockets it is up to four times slower than storing past the
// cache, straight to memory. A virtual core can move from one case to the other at any moment, so
// both ways are timed as they are used.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "kernels/kernels.hpp"

namespace ringway::shm {

class Filler {
 public:
  static constexpr size_t kSmallest = size_t{4} << 10;  // up to here, the timing is noise

  void fill(const Kernels& kernels, std::byte* target, const std::byte* source, size_t length) {
    const auto start = std::chrono::steady_clock::now();
    (streaming_left_ > 0 ? kernels.stream : kernels.copy)(target, source, length);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    const double cost = took.count() / static_cast<double>(length);

    if (streaming_left_ > 0) {
      streaming_left_ -= std::min(streaming_left_, length);
      // About the best of late, since page faults and interruptions only ever add.
      streaming_cost_ = streaming_cost_ == 0 ? cost : std::min(cost, kDrift * streaming_cost_);
      return;
    }
    slow_in_a_row_ = cost > kHandicap * streaming_cost_ ? slow_in_a_row_ + 1 : 0;
    if (slow_in_a_row_ == kPatience) {
      slow_in_a_row_ = 0;
      streaming_left_ = length * (streaming_cost_ == 0 ? kFirstSpell : kSpell);
    }
  }

 private:
  static constexpr double kDrift = 1.02;
  static constexpr double kHandicap = 2.75;  // streaming also costs the reader, who misses
  // More than there are buffers in use, whose first writes after streaming miss as well.
  static constexpr int kPatience = 14;
  // Payloads streamed before the cache gets another try.
  static constexpr size_t kFirstSpell = 32;
  static constexpr size_t kSpell = 512;

  double streaming_cost_ = 0;  // seconds per byte
  size_t streaming_left_ = 0;
  int slow_in_a_row_ = 0;
};

}  // namespace ringway::shm
