#include "convert/moments.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "convert/kernels.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

constexpr int64_t kRows = 256;  // so that the sums of bytes fit in 16 bits
[[maybe_unused]] constexpr int64_t kBytesAtOnce =
    16384;  // so that the sum of their squares fits in 32 bits
constexpr int64_t kLongLine = 512;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T>
constexpr int64_t kLanes = sizeof(T) == 1 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 32 : 8;

void add_sums(Moments& out, double count, double sum, double squares, double least, double most) {
  out.count += count, out.sum += sum, out.squares += squares;
  out.least = std::min(out.least, least), out.most = std::max(out.most, most);
}

template <class T>
void add_one(T value, Moments& out) {
  if (value != value) return;
  const double exact = double(value), moved = exact - out.shift;
  add_sums(out, 1, moved, moved * moved, exact, exact);
}

// The CPU does not fetch across the end of a page by itself.
void fetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 4096));
}

// The compiler's own vector types, which become AVX2 or NEON.
template <class T, int Count>
struct Vector {
  typedef T type __attribute__((vector_size(sizeof(T) * Count)));
};

// The running sums of four neighbouring lanes.
template <bool SkipsNaN>
class FourLanes {
 public:
  explicit FourLanes(Moments* const* out) : out_(out) {
    const double shifts[] = {out[0]->shift, out[1]->shift, out[2]->shift, out[3]->shift};
    std::memcpy(&shift_, shifts, sizeof shifts);
  }

  template <class T>
  void add(const T* four) {
    const Doubles value{double(four[0]), double(four[1]), double(four[2]), double(four[3])};
    Doubles moved = value - shift_;
    if constexpr (SkipsNaN) {
      const Integers is_number = value == value;  // each lane is -1 or 0
      moved = Doubles(Integers(moved) & is_number), count_ -= is_number;
    }
    sum_ += moved, squares_ += moved * moved;
    least_ = value < least_ ? value : least_, most_ = value > most_ ? value : most_;
  }

  bool met_nan() const { return std::isnan(squares_[0] + squares_[1] + squares_[2] + squares_[3]); }

  void finish(int64_t rows) const {
    for (int i = 0; i < 4; ++i) {
      const int64_t count = SkipsNaN ? count_[i] : rows;
      add_sums(*out_[i], double(count), sum_[i], squares_[i], least_[i], most_[i]);
    }
  }

 private:
  using Doubles = Vector<double, 4>::type;
  using Integers = decltype(Doubles{} == Doubles{});

  Moments* const* out_;
  Doubles shift_, sum_{}, squares_{};
  Doubles least_{kInfinity, kInfinity, kInfinity, kInfinity}, most_ = -least_;
  Integers count_{};
};

// Adds `rows` rows of `kLanes` neighbouring values, each lane to its own result.
template <class T, bool SkipsNaN = false>
void add_lanes(const T* values, int64_t rows, int64_t pitch, Moments* const* out) {
  if constexpr (sizeof(T) < 4) {  // compilers convert narrow integers to doubles one by one
    int32_t wide[kRows * 8];
    for (int64_t row = 0; row < rows; ++row) std::copy_n(values + row * pitch, 8, wide + row * 8);
    add_lanes(wide, rows, 8, out);
  } else {
    FourLanes<SkipsNaN> first(out), second(out + 4);
    for (int64_t i = 0; i < rows * pitch; i += pitch) {
      fetch_ahead(values + i);
      first.add(values + i), second.add(values + i + 4);
    }
    if constexpr (std::is_floating_point_v<T> && !SkipsNaN)
      if (first.met_nan() || second.met_nan()) return add_lanes<T, true>(values, rows, pitch, out);
    first.finish(rows), second.finish(rows);
  }
}

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
// Bytes are added up exactly, as integers. Masks and shifts widen them without leaving their lanes.
template <>
void add_lanes(const uint8_t* values, int64_t rows, int64_t pitch, Moments* const* out) {
  using Halves = Vector<uint16_t, 16>::type;
  using Words = Vector<uint32_t, 8>::type;
  Vector<uint8_t, 32>::type bytes, most = {}, least = ~most;
  Halves sum[2] = {};
  Words squares[4] = {};
  for (int64_t row = 0; row < rows; ++row, values += pitch) {
    std::memcpy(&bytes, values, sizeof bytes);
    least = bytes < least ? bytes : least, most = bytes > most ? bytes : most;
    const Halves even = Halves(bytes) & 0xFF, odd = Halves(bytes) >> 8;
    const Words even_squares = Words(even * even), odd_squares = Words(odd * odd);
    sum[0] += even, squares[0] += even_squares & 0xFFFF, squares[2] += even_squares >> 16;
    sum[1] += odd, squares[1] += odd_squares & 0xFFFF, squares[3] += odd_squares >> 16;
  }
  for (int i = 0; i < 32; ++i) {
    const double count = double(rows), shift = out[i]->shift, total = sum[i % 2][i / 2];
    add_sums(*out[i], count, total - count * shift,
             squares[i % 4][i / 4] + shift * (count * shift - 2 * total), least[i], most[i]);
  }
}
#endif

// The values of each row go to the results in turn, `inner` to each.
template <class T>
void add_rows(const T* values, int64_t rows, int64_t kept, int64_t inner, Moments* out) {
  // Narrow rows are taken several at a time, so that the lanes are all filled.
  const int64_t width = kept * inner,
                together = width % kLanes<T> && width < kLongLine ? kLanes<T> : 1;
  const int64_t pitch = width * together, wide = rows / together, lanes = pitch - pitch % kLanes<T>;
  // Rows that lie a power of two apart compete for the same few lines of the CPU's cache.
  const int64_t most_rows = pitch * int64_t(sizeof(T)) % 2048 ? kRows : kRows / 4;
  for (int64_t row = 0; row < wide; row += most_rows) {
    const int64_t count = std::min(most_rows, wide - row);
    int64_t position = 0, step = 0;
    for (int64_t column = 0; column < lanes; column += kLanes<T>) {
      Moments* targets[kLanes<T>];
      for (Moments*& target : targets) {
        target = out + position;
        if (++step == inner) step = 0, position = position + 1 == kept ? 0 : position + 1;
      }
      add_lanes(values + row * pitch + column, count, pitch, targets);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row >= wide * together ? 0 : together == 1 ? lanes : width;
    for (int64_t i = first; i < width; ++i) add_one(values[row * width + i], out[i / inner]);
    if (first == width) row = std::max(row, wide * together - 1);
  }
}

#ifdef __x86_64__
// AVX2 has instructions that add up bytes and their products. `count` is a multiple of 32.
__attribute__((target("avx2"))) void add_bytes(const uint8_t* values, int64_t count, Moments& out) {
  const __m256i zero = _mm256_setzero_si256(), low_bytes = _mm256_set1_epi16(0xFF);
  __m256i sums = zero, squares = zero, most = zero, least = ~zero;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += 32) {
    fetch_ahead(values + i);
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values + i));
    const __m256i even = bytes & low_bytes, odd = _mm256_srli_epi16(bytes, 8);
    sums += _mm256_sad_epu8(bytes, zero);
    squares = _mm256_add_epi32(
        squares, _mm256_add_epi32(_mm256_madd_epi16(even, even), _mm256_madd_epi16(odd, odd)));
    least = _mm256_min_epu8(least, bytes), most = _mm256_max_epu8(most, bytes);
  }
  int32_t parts[8];
  uint8_t lows[32], highs[32], low = 255, high = 0;
  std::memcpy(parts, &squares, 32), std::memcpy(lows, &least, 32), std::memcpy(highs, &most, 32);
  for (int i = 0; i < 32; ++i) low = std::min(low, lows[i]), high = std::max(high, highs[i]);
  const double number = double(count), sum = double(sums[0] + sums[1] + sums[2] + sums[3]);
  add_sums(out, number, sum - number * out.shift,
           std::accumulate(parts, parts + 8, 0) + out.shift * (number * out.shift - 2 * sum), low,
           high);
}
#endif

// Adds neighbouring values that all go to one result.
template <class T>
void add_run(const T* values, int64_t count, Moments& out) {
#ifdef __x86_64__
  if constexpr (sizeof(T) == 1) {
    while (count >= 32 && vector_loops()) {
      const int64_t part = std::min(count - count % 32, kBytesAtOnce);
      add_bytes(values, part, out);
      values += part, count -= part;
    }
  }
#endif
  add_rows(values, count, 1, 1, &out);
}

template <class T>
void find(const std::byte* bytes, int64_t outer, int64_t kept, int64_t inner, Moments* out) {
  const T* values = reinterpret_cast<const T*>(bytes);
  for (int64_t k = 0; k < kept; ++k) {
    out[k] = {0, 0, 0, 0, kInfinity, -kInfinity};
    for (int64_t i = 0; i < outer * inner; ++i) {
      const double value = double(values[(i / inner * kept + k) * inner + i % inner]);
      if (!std::isfinite(value)) continue;
      out[k].shift = value;
      break;
    }
  }
  if (kept == 1) return add_run(values, outer * inner, *out);
  if (inner < (sizeof(T) == 1 ? 512 : 1024)) return add_rows(values, outer, kept, inner, out);
  for (int64_t i = 0; i < outer * kept; ++i) add_run(values + i * inner, inner, out[i % kept]);
}

}  // namespace

void find_moments(const std::byte* values, Type type, int64_t outer, int64_t kept, int64_t inner,
                  Moments* out) {
  const auto run = [&](auto kernel) { kernel(values, outer, kept, inner, out); };
  if (type == Type{'u', 1}) return run(best<find<uint8_t>>());
  if (type == Type{'u', 2}) return run(best<find<uint16_t>>());
  if (type == Type{'i', 2}) return run(best<find<int16_t>>());
  if (type == Type{'i', 4}) return run(best<find<int32_t>>());
  if (type == Type{'f', 4}) return run(best<find<float>>());
  require(type == Type{'f', 8}, "the core has no moments of this type");
  run(best<find<double>>());
}

}  // namespace h5feed
