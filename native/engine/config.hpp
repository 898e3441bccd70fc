// The settings that the engine needs, and how it divides its memory budget.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "engine/frame.hpp"

namespace ringway {

struct Config {
  Peer self = 0;
  int peers = 1;         // processes in the job, this one included
  bool crowded = false;  // whether they outnumber the cores
  size_t inline_limit = 0;
  size_t eager_limit = 0;
  size_t single_copy_limit = 0;  // 0: never
  size_t segment_size = 0;
  size_t buffer_memory = 0;
  double timeout = 0;  // seconds, as the next two
  double warn_after = 0;
  double heartbeat_timeout = 0;
  int spares = 0;  // so many of the peers, the last, are places for replacements

  bool networked = false;  // some peers are far, so polling takes system calls

  // The budget has four equal shares: fast boxes, staging, frames that came before their
  // collective was called, and messages that came before their receive.
  [[nodiscard]] size_t share() const { return buffer_memory / 4; }
  // The most that a frame should carry. Over a network each costs system calls, so it is more.
  // Several are under way at once, and all must fit a share.
  [[nodiscard]] size_t frame_limit(bool near) const {
    return std::min({near ? segment_size : 4 * segment_size, share() / 8, kLargestFrame});
  }
};

// Results of this many bytes would push all else out of the cache, and are written past it.
inline size_t cache_limit() {
  static const size_t kLimit = [] {
    long last_level = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
    last_level = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
    // Ranks share that cache, and large processors report the sum over all their dies.
    return static_cast<size_t>(std::clamp(last_level / 4, 4L << 20, 8L << 20));
  }();
  return kLimit;
}

}  // namespace ringway
