// The memory that the ranks of a host share. Each rank has one seat in it:
//
//   Seat      its doorbell, its vital signs, and the head of its fallback queue
//   cells     which it puts on its peers' queues
//   boxes     which peers claim, to write to it; each comes with a few slots
//   staging   for the payloads that it sends when it has no slot
//
// All of it starts as zeros, and pages take memory only once they are used.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "engine/config.hpp"
#include "engine/frame.hpp"
#include "engine/transport.hpp"

namespace ringway::shm {

inline constexpr size_t kLine = 64;
// Processors fetch lines in pairs, so what different ranks write is kept this far apart.
inline constexpr size_t kApart = 128;
inline constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// The abstract name of a Unix socket.
struct BellName {
  uint8_t length;
  char bytes[15];
};

struct Seat {
  alignas(kApart) std::atomic<Sleeper> sleeper;
  std::atomic<Presence> presence;
  std::atomic<uint32_t> lifeline;  // see Lifeline
  int32_t pid;
  BellName bells[2];  // of a caller, and of the background thread
  alignas(kApart) std::atomic<uint64_t> pulse;
  alignas(kApart) std::atomic<uint64_t> newest_cell;
  std::atomic<uint32_t> boxes_claimed;
  alignas(kApart) char last_words[512];
};
static_assert(sizeof(Seat) <= kPage);

// What the transport itself says of a record. It fits a register.
struct Label {
  enum class Type : uint8_t {
    kFrame,
    kReturn,  // the buffer at `place` is yours again
    kBox,     // from now on I write to your box number `place`
  };

  static_assert(kLargestFrame < size_t{1} << 24);
  uint32_t length : 24;
  Type type : 7;
  uint32_t lap : 1;  // see BoxWriter
  Lease place;       // of the payload, or kNoLease if it follows
};

// A frame, or the transport's own news, as it lies in a box or a cell. A small payload follows it.
struct Record : Label {
  Header header;
};
static_assert(sizeof(Record) == 40);

struct Geometry {
  explicit Geometry(const Config& config);

  size_t cells;
  size_t boxes;
  size_t slot_size;
  size_t box_size;  // with its slots
  size_t staging_size;
  // From the start of a seat:
  size_t cells_at;
  size_t boxes_at;
  size_t staging_at;
  size_t seat_size;
};

// The mapped seats.
class Region {
 public:
  // A descriptor of -1 gives private memory, for a job of one.
  Region(int descriptor, const Config& config);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  [[nodiscard]] std::byte* at(Peer owner, size_t offset) const {
    return base_ + static_cast<size_t>(owner) * geometry.seat_size + offset;
  }
  template <class T>
  [[nodiscard]] T& get(Peer owner, size_t offset) const {
    return *reinterpret_cast<T*>(at(owner, offset));
  }
  [[nodiscard]] Seat& seat(Peer owner) const { return get<Seat>(owner, 0); }

  const Geometry geometry;

 private:
  size_t size_;
  std::byte* base_;
};

}  // namespace ringway::shm
