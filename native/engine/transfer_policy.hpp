// TransferPolicy chooses how a blocking send of several megabytes reaches a local peer.
//
// The sender can copy it into shared memory while the receiver copies it out, or the receiver can
// read it directly. The first is twice as fast between cores that share a cache, and the second a
// third faster between dies. A virtual core can move from one case to the other at any moment, so
// the policy times the sends, and now and then tries the way that was slower.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace ringway {

class TransferPolicy {
 public:
  static constexpr size_t kSmallest = size_t{2} << 20;  // below this, shared memory is no slower

  // Returns whether the next message should be read directly.
  bool choose_direct() {
    const bool direct_is_faster = cost_[1] < cost_[0];
    return ++sends_ % kSendsPerTrial == 0 ? !direct_is_faster : direct_is_faster;
  }

  void record(bool direct, double seconds_per_byte) {
    // A late receiver only ever adds to the time, so a slow send counts for little.
    double& cost = cost_[direct ? 1 : 0];
    cost = cost == 0 ? seconds_per_byte : std::min(seconds_per_byte, kDrift * cost);
  }

 private:
  static constexpr unsigned kSendsPerTrial = 32;
  static constexpr double kDrift = 1.25;

  std::array<double, 2> cost_{};  // through shared memory and direct; 0 until it has been tried
  unsigned sends_ = 0;
};

}  // namespace ringway
