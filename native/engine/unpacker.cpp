#include "engine/unpacker.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace ringway {
namespace {

// The engine sends no heartbeats while it copies, so a large result is copied in steps.
constexpr size_t kUnpackStep = size_t{1} << 20;

size_t count_elements(const StridedView& view) {
  size_t count = 1;
  for (const StridedView::Axis& axis : view.axes) count *= axis.length;
  return count;
}

// Makes the rows as long as possible, and leaves at least one axis.
void merge_axes(StridedView& view) {
  std::vector<StridedView::Axis> merged{{1, 0}};
  for (const StridedView::Axis& axis : view.axes) {
    if (axis.length == 1) continue;
    StridedView::Axis& outer = merged.back();
    if (outer.length == 1 || outer.stride == axis.stride * static_cast<ptrdiff_t>(axis.length)) {
      outer = {outer.length * axis.length, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  view.axes = std::move(merged);
}

// One field of some consecutive elements of a row.
struct Strip {
  std::byte* target;
  ptrdiff_t target_stride;
  const std::byte* source;
  size_t source_stride;
  size_t count;

  template <class Copy>
  void for_each(const Copy& copy) const {
    for (size_t index = 0; index < count; ++index) {
      copy(target + static_cast<ptrdiff_t>(index) * target_stride, source + index * source_stride);
    }
  }
  // With a constant size, the compiler needs no call for each element.
  template <size_t kSize>
  void copy() const {
    for_each([](std::byte* to, const std::byte* from) { std::memcpy(to, from, kSize); });
  }
};

void copy_field(const Strip& strip, const StridedView::Field& field) {
  if (field.swap > 1) {
    return strip.for_each([&](std::byte* to, const std::byte* from) {
      for (size_t at = 0; at < field.size; at += field.swap) {
        std::reverse_copy(from + at, from + at + field.swap, to + at);
      }
    });
  }
  if (field.size == strip.source_stride && std::cmp_equal(field.size, strip.target_stride)) {
    std::memcpy(strip.target, strip.source, strip.count * field.size);
    return;
  }
  switch (field.size) {
    case 1:
      return strip.copy<1>();
    case 2:
      return strip.copy<2>();
    case 4:
      return strip.copy<4>();
    case 8:
      return strip.copy<8>();
    default:
      strip.for_each(
          [&](std::byte* to, const std::byte* from) { std::memcpy(to, from, field.size); });
  }
}

}  // namespace

Unpacker::Unpacker(const std::byte* source, std::vector<StridedView> views)
    : source_(source), views_(std::move(views)) {
  std::erase_if(views_,
                [](const StridedView& view) { return view.element * count_elements(view) == 0; });
  for (StridedView& view : views_) merge_axes(view);
}

void Unpacker::copy_up_to(size_t bytes) {
  while (view_ < views_.size() && copied_ + views_[view_].element <= bytes) {
    const StridedView& view = views_[view_];
    const size_t row = view.axes.back().length;
    copy_from_row(view, std::min(row - element_ % row, (bytes - copied_) / view.element));
    if (element_ == count_elements(view)) {
      ++view_;
      element_ = 0;
    }
  }
}

void Unpacker::copy_all_touched(size_t bytes) {
  copy_up_to(bytes);
  if (view_ < views_.size() && copied_ < bytes) copy_up_to(copied_ + views_[view_].element);
}

bool Unpacker::step() {
  if (view_ < views_.size()) copy_up_to(copied_ + std::max(kUnpackStep, views_[view_].element));
  return view_ == views_.size();
}

void Unpacker::copy_from_row(const StridedView& view, size_t count) {
  std::byte* first = view.base;
  size_t index = element_;
  for (auto axis = view.axes.rbegin(); axis != view.axes.rend(); ++axis) {
    first += static_cast<ptrdiff_t>(index % axis->length) * axis->stride;
    index /= axis->length;
  }
  for (const StridedView::Field& field : view.fields) {
    copy_field({.target = first + field.offset,
                .target_stride = view.axes.back().stride,
                .source = source_ + copied_ + field.offset,
                .source_stride = view.element,
                .count = count},
               field);
  }
  element_ += count;
  copied_ += count * view.element;
}

}  // namespace ringway
