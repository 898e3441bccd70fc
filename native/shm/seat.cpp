#include "shm/seat.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "shm/box.hpp"
#include "shm/queue.hpp"

namespace ringway::shm {

Geometry::Geometry(const Config& config) {
  constexpr size_t kMostBoxes = 16;
  const auto others = static_cast<size_t>(config.peers - 1);
  const size_t ring = round_up(sizeof(Box), kPage);
  cells = std::max(8 * others, std::min(others, kMostBoxes) * Queue::kCellsPerPeer);
  const size_t cells_size = round_up(cells * sizeof(Cell), kPage);
  // Cells and boxes divide one share.
  const size_t room = config.share() - std::min(cells_size, config.share());
  boxes = std::min({others, kMostBoxes, room / (ring + kSlotsPerBox * kPage)});
  const size_t fits = boxes == 0 ? 0 : (room / boxes - ring) / kSlotsPerBox / kPage * kPage;
  slot_size = std::min(round_up(config.segment_size, kPage), fits);
  box_size = ring + kSlotsPerBox * slot_size;
  staging_size = others == 0 ? 0 : config.share() / kPage * kPage;

  cells_at = kPage;
  boxes_at = cells_at + cells_size;
  staging_at = boxes_at + boxes * box_size;
  seat_size = staging_at + staging_size;
}

Region::Region(int descriptor, const Config& config)
    : geometry(config), size_(geometry.seat_size * static_cast<size_t>(config.peers)) {
  const int flags = MAP_SHARED | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* const mapped = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  base_ = static_cast<std::byte*>(mapped);
  // A forked child is no part of the job. A core dump would fill in every untouched page.
  madvise(base_, size_, MADV_DONTFORK);
  madvise(base_, size_, MADV_DONTDUMP);
}

Region::~Region() { munmap(base_, size_); }

}  // namespace ringway::shm
