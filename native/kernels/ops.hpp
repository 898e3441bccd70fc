// The ops, on vectors of T. Each has an `identity`, a `combine` that takes in the next source, and
// a `finish` that runs once before the result is stored.
#pragma once

#include <limits>

#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

template <class T>
using Limits = std::numeric_limits<T>;

// The base of ops that only select or flip bits.
template <class T>
struct Exact {
  static Vector<T> finish(Vector<T> result, T /*divisor*/) { return result; }
};

// The base of arithmetic ops. Which NaN results depends on the CPU and on the compiler's order of
// the operands, so every NaN is replaced by the same one.
template <class T>
struct Arithmetic {
  static_assert(!Limits<T>::is_integer || !Limits<T>::is_signed, "signed overflow is undefined");

  static Vector<T> finish(Vector<T> result, T /*divisor*/) {
    if constexpr (Limits<T>::has_quiet_NaN) {
      return is_nan(result) ? splat(Limits<T>::quiet_NaN()) : result;
    }
    return result;
  }
};

template <class T>
struct Sum : Arithmetic<T> {
  static Vector<T> identity() { return splat<T>(0); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) { return a + b; }
};

template <class T>
struct Mean : Sum<T> {
  static Vector<T> finish(Vector<T> sum, T divisor) { return Sum<T>::finish(sum / divisor, 1); }
};

template <class T>
struct Prod : Arithmetic<T> {
  static Vector<T> identity() { return splat<T>(1); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) { return a * b; }
};

template <class T>
struct Min : Exact<T> {
  static Vector<T> identity() {
    return splat(Limits<T>::has_infinity ? Limits<T>::infinity() : Limits<T>::max());
  }
  static Vector<T> combine(Vector<T> a, Vector<T> b) {
    if constexpr (Limits<T>::is_integer) return a < b ? a : b;
    return ((a <= b) | is_nan(a)) ? a : b;
  }
};

template <class T>
struct Max : Exact<T> {
  static Vector<T> identity() {
    return splat(Limits<T>::has_infinity ? T(-Limits<T>::infinity()) : Limits<T>::lowest());
  }
  static Vector<T> combine(Vector<T> a, Vector<T> b) {
    if constexpr (Limits<T>::is_integer) return a > b ? a : b;
    return ((a >= b) | is_nan(a)) ? a : b;
  }
};

template <class T>
struct And : Exact<T> {
  static Vector<T> identity() { return ~splat<T>(0); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) { return a & b; }
};

template <class T>
struct Or : Exact<T> {
  static Vector<T> identity() { return splat<T>(0); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) { return a | b; }
};

template <class T>
struct Xor : Exact<T> {
  static Vector<T> identity() { return splat<T>(0); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) { return a ^ b; }
};

}  // namespace ringway::RINGWAY_KERNEL_SET
