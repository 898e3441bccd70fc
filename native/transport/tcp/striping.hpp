// Striping: how a large frame is divided among the rails to one peer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace ringway::tcp {

struct RailLoad {
  double speed;    // bytes per second
  double backlog;  // bytes
};

// Returns how many bytes each rail gets, so that all rails that get any finish at the same time,
// given their speeds and backlogs.
inline std::vector<uint32_t> stripe(uint32_t length, std::span<const RailLoad> loads) {
  constexpr double kSmallestStripe = 2048;  // less is not worth a system call

  std::vector<size_t> rails(loads.size());
  std::iota(rails.begin(), rails.end(), 0);
  double seconds = 0;  // until the chosen rails finish
  const auto stripe_size = [&](size_t rail) {
    return loads[rail].speed * seconds - loads[rail].backlog;
  };
  for (;;) {
    RailLoad all{0, static_cast<double>(length)};
    for (const size_t rail : rails) {
      all = {all.speed + loads[rail].speed, all.backlog + loads[rail].backlog};
    }
    seconds = all.backlog / all.speed;
    const auto least = std::ranges::min_element(rails, {}, stripe_size);
    if (rails.size() == 1 || stripe_size(*least) >= kSmallestStripe) break;
    rails.erase(least);
  }
  std::vector<uint32_t> lengths(loads.size());
  for (const size_t rail : rails) lengths[rail] = static_cast<uint32_t>(stripe_size(rail));
  lengths[rails[0]] += length - std::reduce(lengths.begin(), lengths.end());  // what rounding lost
  return lengths;
}

}  // namespace ringway::tcp
