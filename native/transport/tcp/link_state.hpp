// LinkState is what a rank knows about one pair of addresses, from all its rails between them.
//
// On a congested link, TCP can starve one connection for many seconds while others move. That looks
// like a failure from the one connection, but not from all of them together: data keeps arriving,
// and some of it after long gaps. On a cut link nothing arrives, and a firewall that blocks one
// connection does not delay the others.
#pragma once

#include <limits>

namespace ringway::tcp {

class LinkState {
 public:
  void tick(double elapsed) {
    since_received_ += elapsed;
    since_delayed_ += elapsed;
  }
  // Records that a rail has received data, after `gap` seconds without any.
  void on_received(double gap) {
    since_received_ = 0;
    if (gap > kLongGap) since_delayed_ = 0;
  }

  [[nodiscard]] bool delivers() const { return since_received_ < kDeliversFor; }
  [[nodiscard]] bool congested() const { return delivers() && since_delayed_ < kCongestedFor; }
  [[nodiscard]] bool may_dial() const { return dials < (probed ? kMaxDials : kMaxProbingDials); }

  bool probed = false;  // full-size packets have passed both ways
  int dials = 0;        // the handshakes that this rank had under way at the last tick or since

 private:
  // In seconds. A long gap is more than two heartbeat intervals.
  static constexpr double kLongGap = 0.5;
  static constexpr double kDeliversFor = 1.0;
  static constexpr double kCongestedFor = 5.0;

  static constexpr int kMaxProbingDials = 2;
  static constexpr int kMaxDials = 16;

  double since_received_ = std::numeric_limits<double>::infinity();
  double since_delayed_ = std::numeric_limits<double>::infinity();
};

}  // namespace ringway::tcp
