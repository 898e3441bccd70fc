// Staging is the first-fit allocator of a rank's staging area. It counts the readers of each span,
// and frees the span when the last of them has released it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "transport/shm/segment.hpp"

namespace ringway::shm {

class Staging {
 public:
  explicit Staging(size_t size) : size_(size) {}

  // Returns the offset of the lowest span that fits, so that the same few pages are reused.
  std::optional<size_t> allocate(size_t length, size_t readers) {
    length = round_up(length, kLinePair);
    size_t start = 0;
    auto above = spans_.begin();
    for (; above != spans_.end() && above->start - start < length; ++above) start = above->end;
    if (start + length > size_) return std::nullopt;
    spans_.insert(above, {start, start + length, readers});
    return start;
  }

  // Records that one reader has finished with the span.
  void release(size_t start) {
    const auto span = std::ranges::lower_bound(spans_, start, {}, &Span::start);
    if (--span->readers == 0) spans_.erase(span);
  }

 private:
  struct Span {
    size_t start;
    size_t end;
    size_t readers;
  };

  size_t size_;
  std::vector<Span> spans_;  // by start
};

}  // namespace ringway::shm
