// The fallback queue: any rank can write to any other, in memory linear in the number of ranks.
//
// The writer fills a cell of its own and pushes it on the reader's stack with one compare-and-swap.
// The reader takes the whole stack and reverses it. There is no moment at which a writer that
// dies or freezes could block the others, as it could with a half-written entry in a shared ring.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shm/seat.hpp"

namespace ringway::shm {

struct alignas(kApart) Cell {
  static constexpr size_t kPayload = 200;

  uint64_t older;  // the cell below it on the stack
  std::atomic<uint64_t> taken;
  Record record;
  std::byte payload[kPayload];
};
static_assert(sizeof(Cell) == 256);

class Queue {
 public:
  // So that peers that are not reading cannot take them all.
  static constexpr size_t kCellsPerPeer = 64;

  Queue(const Region& region, const Config& config);

  // Whether a cell can go to `to`, and `cells` are free in all.
  bool has_room(Peer to, size_t cells);
  void write(Peer to, const Record& record, std::span<const std::byte> payload);
  // Only for a peer that will never touch its cells again.
  void reclaim_all(Peer from);

  // Calls `deliver(peer, record)` for all that has come, oldest first.
  template <class Deliver>
  bool read(const Deliver& deliver) {
    if (newest_.load(std::memory_order_relaxed) == 0) return false;
    for (Name name = newest_.exchange(0, std::memory_order_acquire); name != 0;) {
      batch_.push_back(name);
      name = cell(name).older;
    }
    for (; !batch_.empty(); batch_.pop_back()) {
      Cell& next = cell(batch_.back());
      deliver(owner(batch_.back()), next.record);
      next.taken.store(1, std::memory_order_release);
    }
    return true;
  }

 private:
  using Name = uint64_t;  // the owner plus one, then the index; 0 is no cell

  static Peer owner(Name name) { return static_cast<Peer>(name >> 32) - 1; }
  [[nodiscard]] Cell& cell(Name name) const {
    const size_t index = static_cast<uint32_t>(name);
    return region_.get<Cell>(owner(name), region_.geometry.cells_at + index * sizeof(Cell));
  }
  void reclaim(std::vector<Name>& lent);

  const Region& region_;
  std::atomic<uint64_t>& newest_;
  std::vector<Name> free_;
  std::vector<std::vector<Name>> lent_;  // by peer, oldest first
  std::vector<Name> batch_;
};

}  // namespace ringway::shm
