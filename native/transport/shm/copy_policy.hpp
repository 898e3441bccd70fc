// CopyPolicy chooses between ordinary and streaming stores for a buffer that a peer read last.
//
// Ordinary stores must first take each line out of that peer's cache. That is fast between cores
// that share a cache. Between dies or sockets it is up to four times slower than streaming stores,
// which go straight to memory. A virtual core can move from one case to the other at any moment, so
// the policy times both kinds of copy as it uses them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "kernels/kernels.hpp"

namespace ringway::shm {

class CopyPolicy {
 public:
  static constexpr size_t kSmallest = size_t{4} << 10;  // up to here, the timing is noise

  void fill(const Kernels& kernels, std::byte* target, const std::byte* source, size_t length) {
    const auto start = std::chrono::steady_clock::now();
    (streaming_left_ > 0 ? kernels.stream : kernels.copy)(target, source, length);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    const double cost = took.count() / static_cast<double>(length);

    if (streaming_left_ > 0) {
      streaming_left_ -= std::min(streaming_left_, length);
      // Track roughly the best recent time, since page faults and interrupts only ever add to it.
      streaming_cost_ = streaming_cost_ == 0 ? cost : std::min(cost, kDrift * streaming_cost_);
      return;
    }
    slow_in_a_row_ = cost > kSwitchFactor * streaming_cost_ ? slow_in_a_row_ + 1 : 0;
    if (slow_in_a_row_ == kSlowCopiesToSwitch) {
      slow_in_a_row_ = 0;
      streaming_left_ = length * (streaming_cost_ == 0 ? kFirstStreamingRun : kStreamingRun);
    }
  }

 private:
  static constexpr double kDrift = 1.02;
  // Ordinary stores must be this many times slower, because streaming also costs the reader cache
  // misses.
  static constexpr double kSwitchFactor = 1.75;
  // This exceeds the number of buffers in use, because the first write to each of them after
  // streaming is slow too.
  static constexpr int kSlowCopiesToSwitch = 14;
  // How many payloads are streamed before ordinary stores are tried again.
  static constexpr size_t kFirstStreamingRun = 32;
  static constexpr size_t kStreamingRun = 512;

  double streaming_cost_ = 0;  // seconds per byte
  size_t streaming_left_ = 0;
  int slow_in_a_row_ = 0;
};

}  // namespace ringway::shm
