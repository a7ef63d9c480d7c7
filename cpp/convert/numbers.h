// Converts one number to another type, as NumPy's `astype` does.
#pragma once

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

// C++ leaves a float that is out of range undefined. This gives what NumPy gives on x86.
template <class To, class From>
To to_integer(From value, int& invalid) {
  constexpr bool narrow = sizeof(To) < 4 || std::is_same_v<To, int32_t>;
  using Wide = std::conditional_t<narrow, int32_t, int64_t>;
  constexpr From least = From(std::numeric_limits<Wide>::min());
  if constexpr (std::is_same_v<To, uint64_t>) {
    if (value >= -least && value < -2 * least) return To(value);
  }
  const bool fits = value >= least && value < -least;
  invalid |= !fits && !(value < least && value > least - 1);
  return To(Wide(fits ? value : least));
}

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<std::complex<T>> = true;

template <class To, class From>
To convert(From value, int& invalid) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(uint8_t(value != Bool{}), invalid);
  } else if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(widen(value), invalid);
  } else if constexpr (std::is_same_v<To, Bool>) {
    return Bool(value != From{});
  } else if constexpr (kIsComplex<From> && kIsComplex<To>) {
    return To(value);
  } else if constexpr (kIsComplex<From>) {
    return convert<To>(value.real(), invalid);
  } else if constexpr (kIsComplex<To>) {
    return To(typename To::value_type(value));
  } else if constexpr (std::is_same_v<To, Half> && std::is_same_v<From, double>) {
    return to_half(round_to_odd(value));
  } else if constexpr (std::is_same_v<To, Half>) {
    return to_half(float(value));
  } else if constexpr (std::is_same_v<To, BFloat>) {
    return to_bfloat(float(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return to_integer<To>(value, invalid);
  } else {
    return To(value);
  }
}

}  // namespace h5feed
