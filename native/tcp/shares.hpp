// Divides a frame among rails, so that all that get a share are through with it at the same time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace ringway::tcp {

struct Load {
  double speed;    // bytes per second
  double backlog;  // bytes
};

inline std::vector<uint32_t> divide(uint32_t length, std::span<const Load> loads) {
  constexpr double kSmallestShare = 2048;  // less is not worth a system call

  std::vector<size_t> rails(loads.size());
  std::iota(rails.begin(), rails.end(), 0);
  double seconds = 0;  // until they are through
  const auto share = [&](size_t rail) { return loads[rail].speed * seconds - loads[rail].backlog; };
  for (;;) {
    Load all{0, static_cast<double>(length)};
    for (const size_t rail : rails) {
      all = {all.speed + loads[rail].speed, all.backlog + loads[rail].backlog};
    }
    seconds = all.backlog / all.speed;
    const auto least = std::ranges::min_element(rails, {}, share);
    if (rails.size() == 1 || share(*least) >= kSmallestShare) break;
    rails.erase(least);
  }
  std::vector<uint32_t> lengths(loads.size());
  for (const size_t rail : rails) lengths[rail] = static_cast<uint32_t>(share(rail));
  lengths[rails[0]] += length - std::reduce(lengths.begin(), lengths.end());  // what rounding lost
  return lengths;
}

}  // namespace ringway::tcp
