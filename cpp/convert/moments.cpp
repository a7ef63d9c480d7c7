#include "convert/moments.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "convert/kernels.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

constexpr int64_t kRows = 512;  // so that the sums of bytes fit in 32 bits
constexpr int64_t kLongLine = 512;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T>
constexpr int64_t kLanes = sizeof(T) == 1 ? 32 : 16;

template <class T>
void add_one(T value, Moments& out) {
  if (value != value) return;
  const double exact = double(value), moved = exact - out.shift;
  out.count += 1, out.sum += moved, out.squares += moved * moved;
  out.least = std::min(out.least, exact), out.most = std::max(out.most, exact);
}

// Adds `rows` rows of `kLanes` neighbouring values, each lane to its own result. The lanes are
// independent, which lets the compiler vectorise the loop without reordering any sum.
template <class T>
void add_lanes(const T* values, int64_t rows, int64_t pitch, Moments* const* out) {
  constexpr int64_t kCount = kLanes<T>;
  constexpr bool kFloat = std::is_floating_point_v<T>;
  using Sum = std::conditional_t<sizeof(T) == 1, int32_t, double>;
  using Limits = std::numeric_limits<T>;
  Sum shift[kCount], sum[kCount] = {}, squares[kCount] = {};
  T least[kCount], most[kCount], missing[kCount] = {};
  for (int64_t i = 0; i < kCount; ++i) {
    shift[i] = Sum(out[i]->shift);
    least[i] = kFloat ? Limits::infinity() : Limits::max();
    most[i] = kFloat ? T(-Limits::infinity()) : Limits::min();
  }
  for (int64_t row = 0; row < rows; ++row, values += pitch) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kCount; ++i) {
      const T value = values[i];
      if constexpr (sizeof(T) == 1) {
        const auto moved = int16_t(value - int16_t(shift[i]));
        sum[i] += moved, squares[i] += uint16_t(moved * moved);
      } else {
        const Sum moved = Sum(value == value ? value : T(shift[i])) - shift[i];
        sum[i] += moved, squares[i] += moved * moved;
      }
      if constexpr (kFloat) missing[i] += value == value ? T(0) : T(1);
      least[i] = value < least[i] ? value : least[i];
      most[i] = value > most[i] ? value : most[i];
    }
  }
  for (int64_t i = 0; i < kCount; ++i) {
    Moments& each = *out[i];
    each.count += double(rows) - double(missing[i]), each.sum += sum[i], each.squares += squares[i];
    each.least = std::min(each.least, double(least[i]));
    each.most = std::max(each.most, double(most[i]));
  }
}

// The values of each row go to the results in turn, `inner` to each.
template <class T>
void add_rows(const T* values, int64_t rows, int64_t kept, int64_t inner, Moments* out) {
  // Narrow rows are taken several at a time, so that the lanes are all filled.
  const int64_t width = kept * inner,
                together = width % kLanes<T> && width < kLongLine ? kLanes<T> : 1;
  const int64_t pitch = width * together, wide = rows / together, lanes = pitch - pitch % kLanes<T>;
  for (int64_t row = 0; row < wide; row += kRows) {
    const int64_t count = std::min(kRows, wide - row);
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
  if (kept == 1) return add_rows(values, outer * inner, 1, 1, out);
  if (inner < 8 * kLongLine) return add_rows(values, outer, kept, inner, out);
  for (int64_t i = 0; i < outer * kept; ++i)
    add_rows(values + i * inner, inner, 1, 1, out + i % kept);
}

}  // namespace

void find_moments(const std::byte* values, Type type, int64_t outer, int64_t kept, int64_t inner,
                  Moments* out) {
  const auto run = [&](auto kernel) { kernel(values, outer, kept, inner, out); };
  if (type == Type{'u', 1}) return run(best<find<uint8_t>>());
  if (type == Type{'i', 1}) return run(best<find<int8_t>>());
  if (type == Type{'u', 2}) return run(best<find<uint16_t>>());
  if (type == Type{'i', 2}) return run(best<find<int16_t>>());
  if (type == Type{'i', 4}) return run(best<find<int32_t>>());
  if (type == Type{'f', 4}) return run(best<find<float>>());
  require(type == Type{'f', 8}, "the core has no moments of this type");
  run(best<find<double>>());
}

}  // namespace h5feed
