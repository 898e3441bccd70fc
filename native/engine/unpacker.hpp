// Copies a result from the contiguous memory that the engine fills into the caller's own arrays,
// if those are strided, byte-swapped or several. It is part of the request, so the arrays are
// written before the request is done, and never afterwards.
#pragma once

#include <cstddef>
#include <vector>

namespace ringway {

// An array of any layout. Its elements count in C order.
struct StridedView {
  struct Axis {
    size_t length;
    ptrdiff_t stride;  // bytes
  };
  // Some bytes of each element. Those outside all fields belong to other arrays, and are kept.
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
  // The same, and also an element of which those bytes cover only the start.
  void copy_all_touched(size_t bytes);
  // Copies a bounded amount more, and says whether all is copied.
  bool step();

 private:
  void copy_from_row(const StridedView& view, size_t count);

  const std::byte* source_;
  std::vector<StridedView> views_;
  size_t copied_ = 0;   // bytes of the source
  size_t view_ = 0;     // the one that comes next,
  size_t element_ = 0;  // and the element in it
};

}  // namespace ringway
