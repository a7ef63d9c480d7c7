// The types that can be resampled, and the types in which their weighted sums are made.
#pragma once

#include "convert/kernels.h"
#include "convert/numbers.h"
#include "runtime/error.h"

#ifdef __x86_64__
#include <immintrin.h>
#define H5FEED_AVX2 __attribute__((target("avx2")))
#endif

namespace h5feed {

template <class T>
using Sum = std::conditional_t<sizeof(T) <= 2 || std::is_same_v<T, float>, float, double>;

// The types that have loops of their own for AVX2.
template <class T>
constexpr bool kIsTuned = std::is_same_v<T, uint8_t> || std::is_same_v<T, float>;

template <class T>
Sum<T> to_sum(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return widen(value);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    const uint32_t bits = uint32_t(value) << 16;
    return load<float>(&bits);
  } else {
    return Sum<T>(value);
  }
}

// An integer is rounded to the nearest, with halves going to the even one.
template <class T>
T from_sum(Sum<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return to_bfloat(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else if constexpr (sizeof(T) <= 2) {
    constexpr float kNoFraction = 0x1.8p23f;  // adding it rounds, in a way that can be vectorised
    return T(int32_t(value + kNoFraction - kNoFraction));
  } else {
    using Limits = std::numeric_limits<T>;
    if (value >= double(Limits::max())) return Limits::max();
    return T(std::nearbyint(std::max(value, double(Limits::min()))));
  }
}

// Calls `body` with a value of the C++ type that stands for `type`.
template <class Body>
void with_type(Type type, Body body) {
  const auto is = [&](char kind, auto value) {
    if (!(type == Type{kind, sizeof value})) return false;
    return body(value), true;
  };
  require(is('u', uint8_t{}) || is('f', float{}) || is('b', uint8_t{}) || is('i', int8_t{}) ||
              is('i', int16_t{}) || is('u', uint16_t{}) || is('i', int32_t{}) ||
              is('u', uint32_t{}) || is('i', int64_t{}) || is('u', uint64_t{}) || is('f', Half{}) ||
              is('B', BFloat{}) || is('f', double{}),
          "this type cannot be resampled");
}

#ifdef __x86_64__
// Writes the first `count` of eight sums, `stride` elements apart.
template <class T>
H5FEED_AVX2 inline void store_sums(__m256 sums, T* out, int64_t stride, int64_t count) {
  T values[8];
  T* const to = stride == 1 && count >= 8 ? out : values;
  if constexpr (std::is_same_v<T, float>) {
    _mm256_storeu_ps(to, sums);
  } else {
    const __m256i whole = _mm256_cvtps_epi32(sums);
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(words, words));
  }
  for (int64_t i = 0; to != out && i < std::min<int64_t>(count, 8); ++i)
    out[i * stride] = values[i];
}
#endif

}  // namespace h5feed
