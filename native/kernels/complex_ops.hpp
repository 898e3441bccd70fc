// The ops that combine the real and imaginary parts of complex numbers: product, min and max. Sums
// and means treat the parts as separate reals.
#pragma once

#include "kernels/ops.hpp"
#include "kernels/vector.hpp"

namespace ringway::RINGWAY_KERNEL_SET {

// Each number's real part in both of its lanes, and its imaginary part likewise.
template <class T>
struct Parts {
  explicit Parts(Vector<T> z)
      : real(generate<T>([&](size_t lane) { return z[lane & ~size_t{1}]; })),
        imag(generate<T>([&](size_t lane) { return z[lane | 1U]; })) {}

  Vector<T> real;
  Vector<T> imag;
};

template <class T>
Vector<T> splat_complex(T real, T imag) {
  return generate<T>([=](size_t lane) { return lane % 2 == 0 ? real : imag; });
}

// The textbook product, as in NumPy, without C's special handling of infinities.
template <class T>
struct ComplexProd : Arithmetic<T> {
  static Vector<T> identity() { return splat_complex<T>(1, 0); }
  static Vector<T> combine(Vector<T> a, Vector<T> b) {
    const Vector<T> swapped = generate<T>([&](size_t lane) { return b[lane ^ 1U]; });
    return Parts<T>(a).real * b + Parts<T>(a).imag * (swapped * splat_complex<T>(-1, 1));
  }
};

// NumPy's order: by real part, then by imaginary part. False if any part is NaN.
template <class T>
auto in_order(const Parts<T>& x, const Parts<T>& y) {
  const auto comparable = ~(is_nan(x.imag) | is_nan(y.imag));
  return ((x.real < y.real) & comparable) | ((x.real == y.real) & (x.imag <= y.imag));
}

template <class T>
struct ComplexMin : Min<T> {
  static Vector<T> combine(Vector<T> a, Vector<T> b) {
    const Parts<T> x(a), y(b);
    return (in_order(x, y) | is_nan(x.real) | is_nan(x.imag)) ? a : b;
  }
};

template <class T>
struct ComplexMax : Max<T> {
  static Vector<T> combine(Vector<T> a, Vector<T> b) {
    const Parts<T> x(a), y(b);
    return (in_order(y, x) | is_nan(x.real) | is_nan(x.imag)) ? a : b;
  }
};

}  // namespace ringway::RINGWAY_KERNEL_SET
