// A format moves elements between memory and the lanes that the ops compute in. Positions and
// counts are in lanes.
#pragma once

#include "kernels/half.hpp"
#include "kernels/kernels.hpp"
#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

// Numbers that are computed as they are stored.
template <class T, size_t kParts = 1>
struct Plain {
  using Lane = T;
  static constexpr size_t kLanesPerElement = kParts;

  static size_t lane_size(bool /*partial*/) { return sizeof(T); }

  template <size_t kCount>
  static Vector<T> load(Operand from, size_t at) {
    return read<Vector<T>, kCount * sizeof(T)>(from.data + at * sizeof(T));
  }

  template <size_t kCount>
  static void store(std::byte* to, bool /*partial*/, size_t at, Vector<T> values) {
    write<kCount * sizeof(T)>(to + at * sizeof(T), values);
  }
};

// Real parts in the even lanes, imaginary parts in the odd ones.
template <class T>
using Complex = Plain<T, 2>;

// Any byte but zero loads as all ones, which makes the bitwise ops logical ones.
struct Bool : Plain<uint8_t> {
  template <size_t kCount>
  static Vector<uint8_t> load(Operand from, size_t at) {
    return Vector<uint8_t>(Plain::load<kCount>(from, at) != 0);
  }

  template <size_t kCount>
  static void store(std::byte* to, bool partial, size_t at, Vector<uint8_t> values) {
    Plain::store<kCount>(to, partial, at, values & 1);
  }
};

// Half precision, which is computed in float32. Partial results are stored as float32 too.
template <class Conversion>
struct Half : Plain<float> {
  static size_t lane_size(bool partial) { return partial ? sizeof(float) : sizeof(uint16_t); }

  template <size_t kCount>
  static Floats load(Operand from, size_t at) {
    if (from.partial) return Plain::load<kCount>(from, at);
    const std::byte* halves = from.data + at * sizeof(uint16_t);
    return Conversion::widen(read<Halves, kCount * sizeof(uint16_t)>(halves));
  }

  template <size_t kCount>
  static void store(std::byte* to, bool partial, size_t at, Floats values) {
    if (partial) return Plain::store<kCount>(to, partial, at, values);
    write<kCount * sizeof(uint16_t)>(to + at * sizeof(uint16_t), Conversion::narrow(values));
  }
};

}  // namespace ringway::RINGWAY_KERNEL_SET
