// BufferPool allocates the payloads of TCP frames. Sizes are rounded up to powers of two, and freed
// buffers are reused, so that they stay in the cache.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <vector>

namespace ringway::tcp {

using Buffer = std::shared_ptr<std::byte[]>;

// The pool must outlive its buffers.
class BufferPool {
 public:
  explicit BufferPool(size_t max_spare) : max_spare_(max_spare) {}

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
              if (spare_bytes_ + size > max_spare_) return;
              spare_[order].push_back(std::move(owned));
              spare_bytes_ += size;
            }};
  }

 private:
  static constexpr size_t kSmallest = 128;

  const size_t max_spare_;
  size_t spare_bytes_ = 0;
  std::array<std::vector<std::unique_ptr<std::byte[]>>, 32> spare_;  // by power of two
};

}  // namespace ringway::tcp
