// Checks every kernel set that this CPU supports, bit for bit, against a scalar reference that
// shares no code with them. `--huge` adds a count over 2^32, which takes a few seconds more.
#include "kernels/kernels.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <concepts>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace ringway {
namespace {

using Bytes = std::vector<std::byte>;

uint64_t random_bits() {
  static std::mt19937_64 generator(2024);  // NOLINT(bugprone-random-generator-seed): repeatable
  return generator();
}

size_t below(size_t limit) { return random_bits() % limit; }
bool one_in(size_t n) { return below(n) == 0; }

[[noreturn]] void fail(const Kernels& set, const std::string& what) {
  std::fprintf(stderr, "FAILED in the %s set: %s\n", set.name, what.c_str());
  std::_Exit(1);
}

template <class T>
T get(const Bytes& bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void append(Bytes& bytes, T value) {
  const auto raw = std::bit_cast<std::array<std::byte, sizeof(T)>>(value);
  for (const std::byte byte : raw) bytes.push_back(byte);
}

// ---- Half precision, from its definition ----

struct HalfFormat {
  unsigned fraction_bits;
  int bias;

  [[nodiscard]] uint32_t infinity() const { return (2U * unsigned(bias) + 1) << fraction_bits; }

  // Reads the bits of infinity as the next power of two.
  [[nodiscard]] double magnitude(uint32_t bits) const {
    const uint32_t one = 1U << fraction_bits;
    const auto exponent = static_cast<int>(bits / one);
    const uint32_t digits = bits % one + (exponent > 0 ? one : 0);
    return std::ldexp(digits, std::max(exponent, 1) - bias - int(fraction_bits));
  }

  [[nodiscard]] float widen(uint16_t half) const {
    const uint32_t sign = (half & 0x8000U) << 16U;
    const uint32_t bits = half & 0x7fffU;
    if (bits < infinity())
      return static_cast<float>(sign != 0 ? -magnitude(bits) : magnitude(bits));
    const uint32_t payload = (bits - infinity()) << (23 - fraction_bits);
    const uint32_t quiet = payload != 0 && bias == 15 ? 0x400000 : 0;  // bfloat16 is only shifted
    return std::bit_cast<float>(sign | 0x7f800000U | quiet | payload);
  }

  [[nodiscard]] uint16_t narrow(float value) const {
    const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) {
      const uint32_t payload = (std::bit_cast<uint32_t>(value) & 0x7fffffU) | 0x400000U;
      return static_cast<uint16_t>(sign | infinity() | payload >> (23 - fraction_bits));
    }
    const double size = std::min<double>(std::fabs(value), magnitude(infinity()));
    const int exponent = std::max(std::ilogb(size), 1 - bias);
    const double digits = std::nearbyint(std::ldexp(size, int(fraction_bits) - exponent));
    const auto lower_binades = static_cast<uint32_t>(exponent + bias - 1) << fraction_bits;
    return static_cast<uint16_t>(sign | (lower_binades + static_cast<uint32_t>(digits)));
  }
};

HalfFormat half_format(Dtype dtype) {
  return dtype == Dtype::kFloat16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
}

// ---- The ops, on single values ----

template <class T>
constexpr bool kIsComplex = std::is_class_v<T>;

template <class T>
T identity(Op op) {
  using Limits = std::numeric_limits<T>;
  if constexpr (kIsComplex<T>) {
    const auto part = identity<typename T::value_type>(op);
    return {part, op == Op::kProd ? 0 : part};
  } else {
    if (op == Op::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (op == Op::kMax) return Limits::has_infinity ? T(-Limits::infinity()) : Limits::lowest();
    if (op == Op::kAnd) return static_cast<T>(-1);
    return op == Op::kProd ? 1 : 0;
  }
}

// For bool too: converting back to it makes a sum an or.
template <std::integral T>
T combine(Op op, T a, T b) {
  const auto x = uint64_t(+a), y = uint64_t(+b);
  if (op == Op::kMin) return std::min(a, b);
  if (op == Op::kMax) return std::max(a, b);
  if (op == Op::kSum) return static_cast<T>(x + y);
  if (op == Op::kAnd) return static_cast<T>(x & y);
  if (op == Op::kOr) return static_cast<T>(x | y);
  if (op == Op::kXor) return static_cast<T>(x ^ y);
  const uint64_t product = x * y;
  return static_cast<T>(product);
}

template <std::floating_point T>
T combine(Op op, T a, T b) {
  if (op == Op::kSum || op == Op::kMean) return a + b;
  if (op == Op::kProd) return a * b;
  if (std::isnan(a)) return a;
  if (std::isnan(b)) return b;
  return op == Op::kMin ? std::min(a, b) : std::max(a, b);
}

template <class T>
std::complex<T> combine(Op op, std::complex<T> a, std::complex<T> b) {
  if (op == Op::kSum || op == Op::kMean) return a + b;
  if (op == Op::kProd) {
    // Volatile, so that no compiler fuses a multiplication with the addition.
    const volatile T rr = a.real() * b.real(), ii = a.imag() * b.imag();
    const volatile T ri = a.real() * b.imag(), ir = a.imag() * b.real();
    return {rr - ii, ri + ir};
  }
  if (std::isnan(a.real()) || std::isnan(a.imag())) return a;
  if (std::isnan(b.real()) || std::isnan(b.imag())) return b;
  const std::pair x(a.real(), a.imag()), y(b.real(), b.imag());
  const bool b_wins = op == Op::kMin ? y < x : x < y;
  return b_wins ? b : a;
}

template <class T>
T finish(Op op, T value, uint32_t divisor) {
  if constexpr (kIsComplex<T>) {
    return {finish(op, value.real(), divisor), finish(op, value.imag(), divisor)};
  } else if constexpr (std::is_floating_point_v<T>) {
    if (op == Op::kMin || op == Op::kMax) return value;
    return std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value / T(divisor);
  } else {
    return value;
  }
}

// ---- Whole reductions ----

struct Source {
  Bytes bytes;
  bool partial = false;
};

struct Case {
  Dtype dtype;
  Op op;
  size_t count = 0;
  std::vector<Source> sources = {};
  bool partial = false;
  uint32_t divisor = 1;

  [[nodiscard]] bool holds_halves(bool is_partial) const { return is_half(dtype) && !is_partial; }
};

// Calls `visit` with a value of the type that the dtype is computed in.
auto with_type(Dtype dtype, auto visit) {
  // clang-format off
  switch (dtype) {
    case Dtype::kBool: return visit(bool{});
    case Dtype::kInt8: return visit(int8_t{});
    case Dtype::kInt16: return visit(int16_t{});
    case Dtype::kInt32: return visit(int32_t{});
    case Dtype::kInt64: return visit(int64_t{});
    case Dtype::kUint8: return visit(uint8_t{});
    case Dtype::kUint16: return visit(uint16_t{});
    case Dtype::kUint32: return visit(uint32_t{});
    case Dtype::kUint64: return visit(uint64_t{});
    case Dtype::kFloat64: return visit(double{});
    case Dtype::kComplex64: return visit(std::complex<float>{});
    case Dtype::kComplex128: return visit(std::complex<double>{});
    default: return visit(float{});
  }
  // clang-format on
}

template <class T>
T element(const Case& c, const Source& source, size_t index) {
  if constexpr (std::is_same_v<T, float>) {
    if (c.holds_halves(source.partial)) {
      return half_format(c.dtype).widen(get<uint16_t>(source.bytes, index));
    }
  }
  return get<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>>(source.bytes, index);
}

template <class T>
void append_element(const Case& c, bool partial, Bytes& bytes, T value) {
  if constexpr (std::is_same_v<T, float>) {
    if (c.holds_halves(partial)) return append(bytes, half_format(c.dtype).narrow(value));
  }
  append(bytes, value);
}

Bytes reference(const Case& c) {
  const uint32_t divisor = c.op == Op::kMean && !c.partial ? c.divisor : 1;
  const bool is_copy = c.sources.size() == 1 && divisor == 1 && c.dtype != Dtype::kBool &&
                       c.holds_halves(c.sources[0].partial) == c.holds_halves(c.partial);
  if (is_copy) return c.sources[0].bytes;

  return with_type(c.dtype, [&]<class T>(T) {
    Bytes result;
    for (size_t i = 0; i < c.count; ++i) {
      T value = c.sources.empty() ? identity<T>(c.op) : element<T>(c, c.sources[0], i);
      for (size_t s = 1; s < c.sources.size(); ++s) {
        value = combine(c.op, value, element<T>(c, c.sources[s], i));
      }
      append_element(c, c.partial, result, finish(c.op, value, divisor));
    }
    return result;
  });
}

// A buffer at any alignment, between guard bytes. Sometimes the upper guard is left to ASan, which
// also sees reads.
class Buffer {
 public:
  explicit Buffer(const Bytes& contents)
      : offset_(below(kGuard)),
        storage_(offset_ + contents.size() + (one_in(2) ? kGuard : 0), kFiller) {
    std::ranges::copy(contents, data());
  }

  static Buffer blank(size_t nbytes) { return Buffer(Bytes(nbytes, kFiller)); }

  std::byte* data() { return storage_.data() + offset_; }

  // Whether the buffer holds `contents`, and the guards are intact.
  [[nodiscard]] bool holds(const Bytes& contents) const {
    Bytes expected(storage_.size(), kFiller);
    std::ranges::copy(contents, expected.data() + offset_);
    return storage_.empty() || std::memcmp(storage_.data(), expected.data(), storage_.size()) == 0;
  }

 private:
  static constexpr size_t kGuard = 64;
  static constexpr std::byte kFiller{0xa5};
  size_t offset_;
  Bytes storage_;
};

// Runs a case with its target, and perhaps a mirror, either apart from the sources or on one.
void check_set(const Kernels& set, const Case& c, const Bytes& expected) {
  const size_t n = c.sources.size();
  std::vector<Buffer> buffers;  // the sources, then two spare ones
  buffers.reserve(n + 2);
  std::vector<Operand> operands;
  operands.reserve(n);
  for (const Source& source : c.sources) {
    operands.push_back({buffers.emplace_back(source.bytes).data(), source.partial});
  }
  const auto place_result = [&] {
    buffers.push_back(Buffer::blank(expected.size()));
    const size_t pick = below(2 * n + 1);
    return pick < n && c.sources[pick].bytes.size() == expected.size() ? pick : buffers.size() - 1;
  };
  const size_t target = place_result();
  const size_t mirror = one_in(2) ? place_result() : target;

  set.find(c.dtype, c.op)({.sources = operands,
                           .target = buffers[target].data(),
                           .mirror = mirror == target ? nullptr : buffers[mirror].data(),
                           .count = c.count,
                           .partial = c.partial,
                           .divisor = c.divisor});

  for (size_t i = 0; i < buffers.size(); ++i) {
    const bool is_result = i == target || i == mirror;
    if (is_result ? buffers[i].holds(expected) : i >= n || buffers[i].holds(c.sources[i].bytes)) {
      continue;
    }
    using std::to_string;
    fail(set, std::string(is_result ? "wrong result" : "changed source") + " for dtype " +
                  to_string(int(c.dtype)) + ", op " + to_string(int(c.op)) + ", " + to_string(n) +
                  " sources of " + to_string(c.count) + (c.partial ? ", partial" : ""));
  }
}

void check(const Case& c) {
  const Bytes expected = reference(c);
  for (const Kernels* set : supported_kernels()) check_set(*set, c, expected);
}

// ---- Random cases ----

// Special values are rare enough that a reduction of many sources does not always end in one.
template <class T>
T random_value(size_t rarity) {
  using Limits = std::numeric_limits<T>;
  if constexpr (kIsComplex<T>) {
    using Part = typename T::value_type;
    const Part real = one_in(2) ? Part{1} : random_value<Part>(rarity);  // ties matter to the order
    return {real, random_value<Part>(rarity)};
  } else if constexpr (std::is_floating_point_v<T>) {
    if (!one_in(rarity)) return static_cast<T>(double(below(1UL << 53U)) * 0x1p-51 - 2);
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    const auto any = static_cast<Bits>(random_bits());
    const T any_nan = std::bit_cast<T>(any | std::bit_cast<Bits>(Limits::infinity()));
    const std::array<T, 6> oddities = {
        0, Limits::infinity(), Limits::max(), Limits::denorm_min(), any_nan, std::bit_cast<T>(any)};
    const T oddity = oddities[below(oddities.size())];
    return one_in(2) ? oddity : -oddity;
  } else {
    const std::array<T, 4> oddities = {0, Limits::min(), Limits::max(), T(random_bits())};
    return one_in(rarity) ? oddities[below(oddities.size())] : T(random_bits() | 1U);
  }
}

Source random_source(const Case& c, size_t rarity) {
  Source source{.bytes = {}, .partial = one_in(3)};
  const bool mostly_false = c.op == Op::kSum || c.op == Op::kMax || c.op == Op::kOr;
  with_type(c.dtype, [&]<class T>(T) {
    for (size_t i = 0; i < c.count; ++i) {
      if constexpr (std::is_same_v<T, bool>) {
        append(source.bytes, uint8_t(one_in(rarity) == mostly_false ? 1 + below(255) : 0));
      } else {
        append_element(c, source.partial, source.bytes, random_value<T>(rarity));
      }
    }
  });
  return source;
}

Case random_case(Dtype dtype, Op op, size_t sources, size_t count) {
  Case c{.dtype = dtype, .op = op, .count = count, .sources = std::vector<Source>(sources)};
  c.partial = one_in(3);
  c.divisor = static_cast<uint32_t>(1 + below(7));
  for (Source& source : c.sources) source = random_source(c, 1 + 2 * sources);
  return c;
}

// ---- The tests ----

bool has_op(Dtype dtype, Op op) {
  return dtype >= Dtype::kFloat16 ? op < Op::kAnd : op != Op::kMean;
}

void test_reduction(Dtype dtype, Op op) {
  for (const Kernels* set : supported_kernels()) {
    if ((set->find(dtype, op) != nullptr) != has_op(dtype, op)) fail(*set, "wrong list of ops");
  }
  if (!has_op(dtype, op)) return;

  // Around one vector and one unrolled step of every set, and past several.
  std::vector<size_t> counts = {0, 1, 2, 3};
  const size_t element_size = is_half(dtype) ? sizeof(float) : size_of(dtype);
  for (const size_t nbytes : {16UL, 32UL, 64UL, 128UL, 256UL, 624UL}) {
    const size_t count = nbytes / element_size;
    counts.insert(counts.end(), {count - 1, count, count + 1});
  }
  for (const size_t sources : {0UL, 1UL, 2UL, 2UL, 2UL, 3UL, 4UL, 7UL}) {
    for (const size_t count : counts) check(random_case(dtype, op, sources, count));
  }
  for (const size_t sources : {64UL, 131UL}) check(random_case(dtype, op, sources, counts.back()));
}

void test_every_half(Dtype dtype) {
  const HalfFormat format = half_format(dtype);
  constexpr size_t kCount = 65536;
  Source halves, others, floats{.bytes = {}, .partial = true};
  for (size_t i = 0; i < kCount; ++i) {
    append(halves.bytes, static_cast<uint16_t>(i));
    append(others.bytes, static_cast<uint16_t>(random_bits()));
    // The value itself, the tie between it and the next, and the floats on either side of the tie.
    const float value = format.widen(static_cast<uint16_t>(i));
    const auto bits = static_cast<uint32_t>(i % 0x8000);
    const auto middle = (format.magnitude(bits) + format.magnitude(bits + 1)) / 2;
    const float tie = bits < format.infinity() ? std::copysign(float(middle), value) : value;
    for (const float x : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      append(floats.bytes, x);
    }
  }
  // Max leaves a NaN's payload alone, so it shows all that a conversion does.
  check({.dtype = dtype, .op = Op::kMax, .count = kCount, .sources = {halves}, .partial = true});
  check({.dtype = dtype, .op = Op::kMax, .count = 4 * kCount, .sources = {floats}});
  for (const Op op : {Op::kSum, Op::kMean, Op::kProd, Op::kMin, Op::kMax}) {
    check({.dtype = dtype, .op = op, .count = kCount, .sources = {halves, others}, .divisor = 3});
  }
}

void test_copies(const Kernels& set) {
  for (const auto copy : {set.copy, set.stream}) {
    Bytes contents;
    for (size_t nbytes = 0; nbytes < 2700; ++nbytes) {
      Buffer source(contents), target = Buffer::blank(nbytes);
      copy(target.data(), source.data(), nbytes);
      if (!target.holds(contents)) fail(set, "copy of " + std::to_string(nbytes) + " bytes");
      append(contents, static_cast<uint8_t>(random_bits()));
    }
    copy(nullptr, nullptr, 0);
  }
}

// The first 2^32 bytes are one small file of zeros, mapped again and again, to save memory.
void test_huge_count(const Kernels& set) {
  constexpr size_t kWindow = size_t{1} << 22U, kWrap = size_t{1} << 32U, kExtra = 1001;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  void* space =
      mmap(nullptr, kWrap + kWindow, kAccess, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const int file = memfd_create("window", 0);
  if (space == MAP_FAILED || ftruncate(file, kWindow) != 0) fail(set, "no memory to map");
  auto* data = static_cast<std::byte*>(space);
  for (size_t at = 0; at < kWrap; at += kWindow) {
    if (mmap(data + at, kWindow, kAccess, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
      fail(set, "no memory to map");
    }
  }
  std::memset(data + kWrap, 3, kExtra + 1);

  const Operand twice[] = {{data, false}, {data, false}};
  set.find(Dtype::kUint8, Op::kSum)({twice, data, nullptr, kWrap + kExtra, false, 1});

  const auto doubled = std::count(data + kWrap, data + kWrap + kExtra, std::byte{6});
  if (doubled != kExtra || data[kWrap + kExtra] != std::byte{3}) fail(set, "a count over 2^32");
  munmap(space, kWrap + kWindow);
  close(file);
}

}  // namespace
}  // namespace ringway

int main(int argc, char** argv) {
  using namespace ringway;
  const bool huge = argc > 1 && std::string_view(argv[1]) == "--huge";
  for (size_t dtype = 0; dtype < kDtypes; ++dtype) {
    for (size_t op = 0; op < kOps; ++op) {
      test_reduction(static_cast<Dtype>(dtype), static_cast<Op>(op));
    }
  }
  test_every_half(Dtype::kFloat16);
  test_every_half(Dtype::kBfloat16);
  for (const Kernels* set : supported_kernels()) {
    test_copies(*set);
    if (huge) test_huge_count(*set);
    std::printf("kernels: %s passed\n", set->name);
  }
}
