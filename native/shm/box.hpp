// A fast box: a ring of cache lines with one writer and one reader.
//
// A record starts a line and its first word is stored last, so the flag, the header and up to 24
// bytes of payload reach the reader in one transfer. That word carries the parity of the lap, which
// tells it from the one that lay there before. A record never wraps: it runs on into spare lines
// past the end, and the next one starts the new lap.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "shm/seat.hpp"

namespace ringway::shm {

inline constexpr size_t kMostInline = 4096;
inline constexpr size_t kSlotsPerBox = 4;

struct Box {
  static constexpr size_t kLines = 256;

  static constexpr size_t lines(size_t payload) {
    return (sizeof(Record) + payload + kLine - 1) / kLine;
  }
  // How far a record at `position` moves it on.
  static constexpr size_t advance(uint64_t position, size_t payload) {
    return std::min(lines(payload), kLines - position % kLines);
  }
  static constexpr uint32_t lap(uint64_t position) { return ~(position / kLines) & 1U; }

  std::byte* line(uint64_t position) { return &ring[position % kLines * kLine]; }
  std::atomic_ref<uint32_t> word(uint64_t position) {
    return std::atomic_ref(*reinterpret_cast<uint32_t*>(line(position)));
  }

  alignas(kApart) std::atomic<uint64_t> read;  // the reader's position, now and then
  alignas(kApart) std::byte ring[(kLines + 1) * kLine + kMostInline];
};

static_assert(std::endian::native == std::endian::little, "Label::lap must be the word's top bit");
inline constexpr unsigned kLapBit = 31;

class BoxWriter {
 public:
  explicit BoxWriter(Box& box) : box_(box) {}

  bool has_room(size_t payload) {
    const uint64_t end = position_ + Box::advance(position_, payload) + 1;  // see `write`
    if (end > limit_) limit_ = box_.read.load(std::memory_order_acquire) + Box::kLines;
    return end <= limit_;
  }

  void write(Label label, const Header& header, std::span<const std::byte> payload) {
    const size_t lines = Box::advance(position_, payload.size());
    const uint64_t next = position_ + lines;
    // The reader looks at the next line next, and old payload there could pass for a record.
    if (was_payload_[next % Box::kLines]) {
      box_.word(next).store((Box::lap(next) ^ 1U) << kLapBit, std::memory_order_relaxed);
      was_payload_[next % Box::kLines] = false;
    }
    std::fill_n(was_payload_.begin() + position_ % Box::kLines + 1, lines - 1, true);

    std::byte* const line = box_.line(position_);
    auto& record = *reinterpret_cast<Record*>(line);
    if (!payload.empty()) std::memcpy(line + sizeof record, payload.data(), payload.size());
    record.place = label.place;
    copy_by_field(record.header, header);
    const auto word = static_cast<uint32_t>(std::bit_cast<uint64_t>(label));
    box_.word(position_).store(word | Box::lap(position_) << kLapBit, std::memory_order_release);
    position_ = next;
    claim(box_.line(next));
  }

 private:
  // The header has just been stored field by field, and a wider load would wait for those stores.
  static void copy_by_field(Header& to, const Header& from) {
    const auto copy = [](auto& field, auto value) {
      static_cast<volatile decltype(value)&>(field) = value;
    };
    copy(to.context, from.context);
    copy(to.number, from.number);
    copy(to.type, from.type);
    copy(to.lane, from.lane);
    copy(to.credit, from.credit);
    to.call = from.call;
  }

  // Fetches a line for writing, so that the next record costs one transfer and not two.
  static void claim(const std::byte* line) {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(*line));  // the builtin needs a compiler flag for this
#else
    __builtin_prefetch(line, 1);
#endif
  }

  Box& box_;
  uint64_t position_ = 0;
  uint64_t limit_ = Box::kLines;
  std::array<bool, Box::kLines> was_payload_{};
};

class BoxReader {
 public:
  explicit BoxReader(Box& box) : box_(&box) {}

  // The next record, or null.
  const Record* peek() {
    const uint32_t word = box_->word(position_).load(std::memory_order_acquire);
    if (word >> kLapBit != Box::lap(position_)) return nullptr;
    return reinterpret_cast<const Record*>(box_->line(position_));
  }

  // Says whether the writer has been told of new room.
  bool pop(size_t payload) {
    position_ += Box::advance(position_, payload);
    if (position_ - told_ < Box::kLines / 4) return false;
    box_->read.store(told_ = position_, std::memory_order_release);
    return true;
  }

 private:
  Box* box_;
  uint64_t position_ = 0;
  uint64_t told_ = 0;
};

}  // namespace ringway::shm
