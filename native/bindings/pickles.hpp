// Converts objects to and from pickles of protocol 5, whose large buffers need no copy.
//
// An object becomes one block of data and any number of out-of-band buffers. Each buffer is sent
// from its own memory, and received into the memory that the new object will use. Without buffers,
// the data is the pickle itself. Otherwise a header with the buffers' sizes comes before it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bindings/interpreter.hpp"

namespace ringway::python {

// Below this size, a copy costs less than a message.
inline constexpr size_t kMinOutOfBand = size_t{64} << 10;

// Memory, and the Python object that owns it if there is one.
struct OwnedMemory {
  // Returns a new uint8 array.
  static OwnedMemory allocate(size_t size);

  nb::object owner;
  std::span<std::byte> bytes;
};

struct Pickled {
  // Buffers of at least `out_of_band` bytes stay out of the data.
  static Pickled dump(PyObject* object, size_t out_of_band = kMinOutOfBand, int32_t tag = 0);

  // For a receiver that has the data: the tag, number and sizes of the buffers that it must add.
  [[nodiscard]] int32_t buffer_tag() const;
  [[nodiscard]] size_t buffer_count() const;
  [[nodiscard]] std::vector<size_t> buffer_sizes() const;
  void allocate_buffers();
  [[nodiscard]] nb::object load() const;

  OwnedMemory data;
  std::vector<OwnedMemory> buffers;
};

}  // namespace ringway::python
