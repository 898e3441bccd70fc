// Says when yielding the core has stopped paying.
//
// Among ranks that wait for each other, a yield is the cheapest way to take turns. But a process
// that only computes keeps the core for its whole time slice, and each wait then costs
// milliseconds. A sleeper that is woken gets its core back at once.
#pragma once

#include <chrono>

namespace ringway {

class Yields {
 public:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool pay(Clock::time_point now) const { return now >= since_; }

  void count(Clock::time_point left, Clock::time_point back) {
    if (!pay(left)) return;
    away_ += back - left;
    if (++count_ < kPerVerdict) return;
    // Peers that move large arrays also make yields slow, but then this rank has its share to do.
    const bool starved = away_ > kPerVerdict * kSlow && back - since_ - away_ < away_ / kLeastShare;
    since_ = starved ? back + kPause : back;
    away_ = {};
    count_ = 0;
  }

 private:
  static constexpr int kPerVerdict = 8;
  static constexpr std::chrono::microseconds kSlow{250};
  static constexpr int kLeastShare = 32;
  static constexpr std::chrono::milliseconds kPause{100};

  Clock::time_point since_;  // when this count began, or will
  Clock::duration away_{};
  int count_ = 0;
};

}  // namespace ringway
