// Memory for frames, reused so that it stays in the cache.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <vector>

namespace ringway::tcp {

using Buffer = std::shared_ptr<std::byte[]>;

// It must outlive its buffers.
class Buffers {
 public:
  explicit Buffers(size_t most_spare) : most_spare_(most_spare) {}

  Buffer take(size_t length) {
    const auto order = static_cast<size_t>(std::bit_width(std::max(length, kSmallest) - 1));
    const size_t size = size_t{1} << order;
    std::byte* memory = nullptr;
    if (spare_[order].empty()) {
      memory = new std::byte[size];
    } else {
      memory = spare_[order].back().release();
      spare_[order].pop_back();
      spare_bytes_ -= size;
    }
    return {memory, [this, order, size](std::byte* used) {
              std::unique_ptr<std::byte[]> owned(used);
              if (spare_bytes_ + size > most_spare_) return;
              spare_[order].push_back(std::move(owned));
              spare_bytes_ += size;
            }};
  }

 private:
  static constexpr size_t kSmallest = 128;

  const size_t most_spare_;
  size_t spare_bytes_ = 0;
  std::array<std::vector<std::unique_ptr<std::byte[]>>, 32> spare_;  // by power of two
};

}  // namespace ringway::tcp
