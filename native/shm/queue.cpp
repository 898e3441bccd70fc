#include "shm/queue.hpp"

#include <algorithm>
#include <cstring>

namespace ringway::shm {

Queue::Queue(const Region& region, const Config& config)
    : region_(region),
      newest_(region.seat(config.self).newest_cell),
      lent_(static_cast<size_t>(config.peers)) {
  for (size_t index = region.geometry.cells; index-- > 0;) {
    free_.push_back(static_cast<Name>(config.self + 1) << 32 | index);
  }
}

void Queue::reclaim(std::vector<Name>& lent) {
  const auto unread = std::ranges::find_if(
      lent, [&](Name name) { return cell(name).taken.load(std::memory_order_acquire) == 0; });
  free_.insert(free_.end(), lent.begin(), unread);
  lent.erase(lent.begin(), unread);
}

void Queue::reclaim_all(Peer from) {
  std::vector<Name>& lent = lent_[static_cast<size_t>(from)];
  free_.insert(free_.end(), lent.begin(), lent.end());
  lent.clear();
}

bool Queue::has_room(Peer to, size_t cells) {
  std::vector<Name>& lent = lent_[static_cast<size_t>(to)];
  reclaim(lent);
  if (free_.size() < cells) {
    for (std::vector<Name>& others : lent_) reclaim(others);
  }
  return lent.size() < kCellsPerPeer && free_.size() >= cells;
}

void Queue::write(Peer to, const Record& record, std::span<const std::byte> payload) {
  const Name name = free_.back();
  free_.pop_back();
  lent_[static_cast<size_t>(to)].push_back(name);

  Cell& fresh = cell(name);
  fresh.taken.store(0, std::memory_order_relaxed);
  fresh.record = record;
  if (!payload.empty()) std::memcpy(fresh.payload, payload.data(), payload.size());
  std::atomic<uint64_t>& newest = region_.seat(to).newest_cell;
  Name older = newest.load(std::memory_order_relaxed);
  do {
    fresh.older = older;
  } while (!newest.compare_exchange_weak(older, name, std::memory_order_release,
                                         std::memory_order_relaxed));
}

}  // namespace ringway::shm
