#include "transport/shm/segment.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "transport/shm/fast_box.hpp"
#include "transport/shm/shared_queue.hpp"

namespace ringway::shm {

SegmentLayout::SegmentLayout(const Config& config) {
  constexpr size_t kMaxBoxes = 16;
  const auto others = static_cast<size_t>(config.peers - 1);
  const size_t ring = round_up(sizeof(FastBox), kPage);
  cells = std::max(8 * others, std::min(others, kMaxBoxes) * SharedQueue::kCellsPerPeer);
  const size_t cells_size = round_up(cells * sizeof(Cell), kPage);
  // Cells and fast boxes share one pool.
  const size_t room = config.pool_size() - std::min(cells_size, config.pool_size());
  boxes = std::min({others, kMaxBoxes, room / (ring + kSlotsPerBox * kPage)});
  const size_t fits = boxes == 0 ? 0 : (room / boxes - ring) / kSlotsPerBox / kPage * kPage;
  slot_size = std::min(round_up(config.segment_size, kPage), fits);
  box_size = ring + kSlotsPerBox * slot_size;
  staging_size = others == 0 ? 0 : config.pool_size() / kPage * kPage;

  cells_at = kPage;
  boxes_at = cells_at + cells_size;
  staging_at = boxes_at + boxes * box_size;
  bytes_per_rank = staging_at + staging_size;
}

Region::Region(int descriptor, const Config& config)
    : layout(config), size_(layout.bytes_per_rank * static_cast<size_t>(config.peers)) {
  const int flags = MAP_SHARED | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* const mapped = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  base_ = static_cast<std::byte*>(mapped);
  // A forked child is not part of the job, and a core dump would allocate every untouched page.
  madvise(base_, size_, MADV_DONTFORK);
  madvise(base_, size_, MADV_DONTDUMP);
}

Region::~Region() { munmap(base_, size_); }

}  // namespace ringway::shm
