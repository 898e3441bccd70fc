// The layout of the memory that the ranks of a host share. Each rank has one segment in it:
//
//   header    its doorbells, its state and heartbeat, and the head of its shared queue
//   cells     which it pushes on its peers' shared queues
//   boxes     the fast boxes through which peers write to it, each with a few payload slots
//   staging   for the payloads that it sends when it has no slot
//
// The memory starts as zeros, and a page takes physical memory only once it is used.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "engine/config.hpp"
#include "engine/frame.hpp"
#include "transport/transport.hpp"

namespace ringway::shm {

inline constexpr size_t kLine = 64;
// Processors fetch cache lines in pairs, so data that different ranks write is kept this far apart.
inline constexpr size_t kLinePair = 128;
inline constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// The abstract name of a Unix socket.
struct DoorbellName {
  uint8_t length;
  char bytes[15];
};

// The start of a rank's segment.
struct SegmentHeader {
  alignas(kLinePair) std::atomic<Waiter> waiter;
  std::atomic<PeerState> state;
  std::atomic<uint32_t> liveness;  // see LivenessFutex
  int32_t pid;
  DoorbellName doorbells[2];  // of a caller, and of the background thread
  // Twice the number of peers that demand progress, plus 1 while this rank defers it. Peers touch
  // it only after a long wait, so it stays in this rank's cache.
  alignas(kLinePair) std::atomic<uint32_t> demands;
  alignas(kLinePair) std::atomic<uint64_t> heartbeat_count;
  alignas(kLinePair) std::atomic<uint64_t> newest_cell;
  std::atomic<uint32_t> boxes_acquired;
  alignas(kLinePair) char exit_reason[512];
};
static_assert(sizeof(SegmentHeader) <= kPage);

// The transport's own header of a record. It fits in a register.
struct RecordHeader {
  enum class Type : uint8_t {
    kFrame,
    kReturn,     // the sender returns the buffer at `location`
    kBoxSwitch,  // the sender now writes to the receiver's fast box number `location`
  };

  static_assert(kLargestFrame < size_t{1} << 24);
  uint32_t length : 24;
  Type type : 7;
  uint32_t lap : 1;  // see fast_box.hpp
  Lease location;    // of the payload, or kNoLease if the payload follows the record
};

// A frame or a control record, as it lies in a fast box or a cell. A small payload follows it.
struct Record : RecordHeader {
  Header header;
};
static_assert(sizeof(Record) == 40);

// The sizes and offsets of the parts of a segment. They follow from the config, so all ranks of a
// host agree on them.
struct SegmentLayout {
  explicit SegmentLayout(const Config& config);

  size_t cells;
  size_t boxes;
  size_t slot_size;
  size_t box_size;  // with its slots
  size_t staging_size;
  // Offsets from the start of a segment:
  size_t cells_at;
  size_t boxes_at;
  size_t staging_at;
  size_t bytes_per_rank;
};

// The mapping of all segments of a host.
class Region {
 public:
  // A descriptor of -1 gives anonymous memory, for a host with one rank.
  Region(int descriptor, const Config& config);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  [[nodiscard]] std::byte* at(Peer owner, size_t offset) const {
    return base_ + static_cast<size_t>(owner) * layout.bytes_per_rank + offset;
  }
  template <class T>
  [[nodiscard]] T& get(Peer owner, size_t offset) const {
    return *reinterpret_cast<T*>(at(owner, offset));
  }
  [[nodiscard]] SegmentHeader& segment_header(Peer owner) const {
    return get<SegmentHeader>(owner, 0);
  }

  const SegmentLayout layout;

 private:
  size_t size_;
  std::byte* base_;
};

}  // namespace ringway::shm
