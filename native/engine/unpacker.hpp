// Unpacker copies a result from the contiguous memory that the engine fills into the caller's own
// arrays, if those are strided, byte-swapped or more than one. It runs as part of the request, so
// the arrays are written before the request is done, and never afterwards.
#pragma once

#include <cstddef>
#include <vector>

namespace ringway {

// An array of any layout. Its elements are numbered in C order.
struct StridedView {
  struct Axis {
    size_t length;
    ptrdiff_t stride;  // bytes
  };
  // A range of bytes in each element. Bytes outside all fields belong to other arrays, and are not
  // written.
  struct Field {
    size_t offset;
    size_t size;
    size_t swap;  // the bytes are reversed in groups of this many; 1 leaves them as they are
  };

  std::byte* base = nullptr;
  size_t element = 0;  // bytes
  std::vector<Axis> axes;
  std::vector<Field> fields;
};

class Unpacker {
 public:
  // `source` holds the elements of the views, one view after another.
  Unpacker(const std::byte* source, std::vector<StridedView> views);

  // Copies the elements that lie within the first `bytes` of the source, and are not yet copied.
  void copy_up_to(size_t bytes);
  // Like `copy_up_to`, but also copies a last element that lies only partly within `bytes`.
  void copy_all_touched(size_t bytes);
  // Copies a bounded amount, and returns whether everything has been copied.
  bool step();

 private:
  void copy_from_row(const StridedView& view, size_t count);

  const std::byte* source_;
  std::vector<StridedView> views_;
  size_t copied_ = 0;   // bytes of the source
  size_t view_ = 0;     // the view to copy next
  size_t element_ = 0;  // the next element in that view
};

}  // namespace ringway
