// Converts one number to another type as NumPy's `astype` does, and notes if it does not fit.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace h5feed {

enum class Bool : uint8_t {};
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
// A count of some unit. The least one is NumPy's NaT, which stands for a missing time.
enum class Time : int64_t { missing = std::numeric_limits<int64_t>::min() };

// The least magnitudes that round to infinity.
constexpr float kHalfOverflow = 65520, kBFloatOverflow = 0x1.ffp127f;

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

inline float widen(Half half) {
  const uint32_t magnitude = uint32_t(half) & 0x7FFF, sign = (uint32_t(half) & 0x8000) << 16;
  const float subnormal = float(magnitude) * 0x1p-24f;
  const uint32_t normal = (magnitude << 13) + (magnitude < 0x7C00 ? 0x38000000 : 0x70000000);
  const uint32_t bits = sign | (magnitude < 0x400 ? load<uint32_t>(&subnormal) : normal);
  return load<float>(&bits);
}

inline Half to_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), magnitude = bits & 0x7FFFFFFF;
  // Floats near 0.5 are spaced as subnormal halves are, so this addition does the rounding.
  const float shifted = std::fabs(value) + 0.5f;
  uint32_t half = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  if (magnitude < 0x38800000) half = load<uint32_t>(&shifted) - 0x3F000000;
  if (magnitude >= 0x477FF000) half = 0x7C00;
  if (magnitude > 0x7F800000) half = 0x7E00 | (magnitude >> 13 & 0x3FF);
  return Half((bits >> 16 & 0x8000) | half);
}

// Rounding to a float whose last bit is set lets a second rounding give the correct result.
inline float round_to_odd(double value) {
  const float nearest = float(value);
  if (double(nearest) == value || value != value) return nearest;
  const uint32_t bits = (load<uint32_t>(&nearest) - (std::fabs(nearest) > std::fabs(value))) | 1;
  return load<float>(&bits);
}

inline BFloat to_bfloat(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  return BFloat(value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Any bit that is set in it means that a value did not fit. It is as wide as the values, so that a
// vectorised loop needs no shuffle to collect it.
template <class From>
using Misfit = std::conditional_t<
    sizeof(From) == 1, uint8_t,
    std::conditional_t<std::is_integral_v<From> && sizeof(From) == 2, uint16_t,
                       std::conditional_t<sizeof(From) <= 4, uint32_t, uint64_t>>>;

// The fraction is cut off. C++ leaves a float that is out of range undefined, so that becomes zero.
template <class To, class From, class Bits>
To from_float(From value, Bits& misfit) {
  using Limits = std::numeric_limits<To>;
  constexpr From least = From(Limits::min()), past_most = 2 * From(Limits::max() / 2 + 1);
  const bool fits = (least - 1 < least ? value > least - 1 : value >= least) & (value < past_most);
  misfit |= Bits(!fits);
  return To(std::conditional_t<(sizeof(To) < 4), int32_t, To>(fits ? value : From{}));
}

// An integer fits another type if this word has no bit above the lowest `kFittingBits`.
template <class To, class From>
std::make_unsigned_t<From> above_least(From value) {
  using Word = std::make_unsigned_t<From>;
  constexpr bool shifts =
      std::is_signed_v<From> && std::is_signed_v<To> && sizeof(To) < sizeof(From);
  return shifts ? Word(Word(value) - Word(std::numeric_limits<To>::min())) : Word(value);
}

template <class To, class From>
constexpr int kFittingBits =
    std::is_signed_v<From> && std::is_signed_v<To>
        ? 8 * int(std::min(sizeof(To), sizeof(From)))
        : std::min(std::numeric_limits<From>::digits, std::numeric_limits<To>::digits);

// It compiles to nothing where every value fits.
template <class To, class From, class Word>
bool exceeds(Word word) {
  if constexpr (kFittingBits<To, From> < 8 * int(sizeof(From)))
    return word >> kFittingBits<To, From>;
  return false;
}

// Whether a finite value has at least this magnitude.
template <class From>
bool overflows(From value, From limit) {
  const From magnitude = std::fabs(value);
  return (magnitude >= limit) & (magnitude < std::numeric_limits<From>::infinity());
}

template <class To, class From, class Bits>
To to_float(From value, Bits& misfit) {
  const To result = To(value);
  if constexpr (std::is_floating_point_v<From> && sizeof(To) < sizeof(From)) {
    using Limits = std::numeric_limits<To>;
    constexpr From past_most = From(Limits::max()) / (1 - From(Limits::epsilon()) / 2);
    misfit |= Bits(overflows(value, (From(Limits::max()) + past_most) / 2));
  }
  return result;
}

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<std::complex<T>> = true;

template <class To, class From, class Bits>
To convert(From value, Bits& misfit) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(uint8_t(value != Bool{}), misfit);
  } else if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(widen(value), misfit);
  } else if constexpr (std::is_same_v<From, Time>) {
    if (value == Time::missing) return convert<To>(std::numeric_limits<float>::quiet_NaN(), misfit);
    return convert<To>(int64_t(value), misfit);
  } else if constexpr (kIsComplex<From> && kIsComplex<To>) {
    using Part = typename To::value_type;
    return {to_float<Part>(value.real(), misfit), to_float<Part>(value.imag(), misfit)};
  } else if constexpr (kIsComplex<From>) {
    misfit |= Bits(value.imag() != 0);
    return convert<To>(value.real(), misfit);
  } else if constexpr (kIsComplex<To>) {
    return to_float<typename To::value_type>(value, misfit);
  } else if constexpr (std::is_same_v<To, Bool>) {
    if constexpr (std::is_floating_point_v<From>) misfit |= Bits(value != value);
    return Bool(value != From{});
  } else if constexpr (std::is_same_v<To, Half> && std::is_same_v<From, double>) {
    misfit |= Bits(overflows(value, double(kHalfOverflow)));
    return to_half(round_to_odd(value));
  } else if constexpr (std::is_same_v<To, Half> || std::is_same_v<To, BFloat>) {
    constexpr bool half = std::is_same_v<To, Half>;
    const float single = to_float<float>(value, misfit);
    misfit |= Bits(overflows(single, half ? kHalfOverflow : kBFloatOverflow));
    return half ? To(to_half(single)) : To(to_bfloat(single));
  } else if constexpr (std::is_floating_point_v<To>) {
    return to_float<To>(value, misfit);
  } else if constexpr (std::is_floating_point_v<From>) {
    return from_float<To>(value, misfit);
  } else {
    misfit |= Bits(exceeds<To, From>(above_least<To>(value)));
    return To(value);
  }
}

}  // namespace h5feed
