// Loops written for x86 by hand. They cover what augmented images and cast rows need: integers of
// one or two bytes and floats, forwards or backwards, into float32, float16 or bfloat16.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "convert/kernels.h"
#include "convert/numbers.h"

#ifdef __x86_64__

#include <immintrin.h>

#define H5FEED_AVX2 __attribute__((target("avx2,f16c")))

namespace h5feed {
namespace {

// Every CPU with AVX2 also has F16C.
const bool has_avx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));
std::atomic<bool> wanted{true};

__m128i load16(const std::byte* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

// Eight values that lie `Step` values apart, as floats. It reads no byte before the lowest of them
// or after the highest, because a mapping may end there.
template <char Kind, int Size, int Step>
H5FEED_AVX2 __m256 load8(const std::byte* first) {
  const std::byte* low = Step < 0 ? first + 7 * Step * Size : first;
  __m256 values;
  if constexpr (Step != 1 && Step != -1) {
    // Two overlapping loads hold four of the bytes each, and a shuffle widens them.
    constexpr int kApart = Step < 0 ? -Step : Step, kSecond = 7 * kApart + 1 - 16;
    constexpr auto pick = [](int i) {
      const int nth = Step < 0 ? 7 - i : i;
      return int(0x80808000u | unsigned(nth * kApart - (nth < 4 ? 0 : kSecond)));
    };
    const __m128i lower = load16(low), upper = load16(low + kSecond);
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(
        Step < 0 ? _mm256_set_m128i(lower, upper) : _mm256_set_m128i(upper, lower),
        _mm256_setr_epi32(pick(0), pick(1), pick(2), pick(3), pick(4), pick(5), pick(6), pick(7))));
  } else if constexpr (Size == 1) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(low));
    values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
  } else if constexpr (Size == 4) {
    values = _mm256_loadu_ps(reinterpret_cast<const float*>(low));
  } else if constexpr (Kind == 'f') {
    values = _mm256_cvtph_ps(load16(low));
  } else if constexpr (Kind == 'i') {
    values = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(load16(low)));
  } else {
    values = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(load16(low)));
  }
  if (Step > 0) return values;
  return _mm256_permutevar8x32_ps(values, _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0));
}

// `To` is 'f' for float32, 'h' for float16 and 'B' for bfloat16.
template <char To, bool Streamed>
H5FEED_AVX2 void store8(std::byte* to, __m256 values) {
  if constexpr (To == 'f') {
    auto* target = reinterpret_cast<float*>(to);
    Streamed ? _mm256_stream_ps(target, values) : _mm256_storeu_ps(target, values);
  } else {
    __m128i halves;
    if constexpr (To == 'h') {
      halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    } else {
      const __m256i bits = _mm256_castps_si256(values);
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
      const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF));
      const __m256i words =
          _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7FC0),
                             _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)));
      halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    }
    auto* target = reinterpret_cast<__m128i*>(to);
    Streamed ? _mm_stream_si128(target, halves) : _mm_storeu_si128(target, halves);
  }
}

// A `Packing` with at most two missing values, for eight numbers at a time.
struct Unpacker {
  H5FEED_AVX2 explicit Unpacker(const Packing& packing)
      : scale(_mm256_set1_ps(float(packing.scale))),
        offset(_mm256_set1_ps(float(packing.offset))),
        first(_mm256_set1_ps(packing.missing.empty() ? NAN : float(packing.missing.front()))),
        last(_mm256_set1_ps(packing.missing.empty() ? NAN : float(packing.missing.back()))),
        low(_mm256_set1_ps(float(packing.low))),
        high(_mm256_set1_ps(float(packing.high))),
        bounded(packing.bounded()) {}

  H5FEED_AVX2 __m256 operator()(__m256 values) const {
    __m256 missing = _mm256_or_ps(_mm256_cmp_ps(values, first, _CMP_EQ_OQ),
                                  _mm256_cmp_ps(values, last, _CMP_EQ_OQ));
    if (bounded) {
      missing = _mm256_or_ps(missing, _mm256_or_ps(_mm256_cmp_ps(values, low, _CMP_LT_OQ),
                                                   _mm256_cmp_ps(values, high, _CMP_GT_OQ)));
    }
    return _mm256_blendv_ps(values * scale + offset, _mm256_set1_ps(NAN), missing);
  }

  const __m256 scale, offset, first, last, low, high;
  const bool bounded;
};

// Keeps the greatest magnitude among finite floats, as its bits. Adding one to the exponent moves
// infinity and NaN into the sign bit, so that they count as the least.
struct GreatestFinite {
  static constexpr int32_t kExponentStep = 1 << 23;

  H5FEED_AVX2 GreatestFinite() : bits(_mm256_setzero_si256()) {}

  H5FEED_AVX2 void add(__m256 values) {
    const __m256i magnitudes =
        _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(0x7FFFFFFF));
    bits = _mm256_max_epi32(bits, _mm256_add_epi32(magnitudes, _mm256_set1_epi32(kExponentStep)));
  }

  H5FEED_AVX2 bool reaches(float limit) const {
    const __m256i below = _mm256_set1_epi32(load<int32_t>(&limit) + kExponentStep - 1);
    return _mm256_movemask_epi8(_mm256_cmpgt_epi32(bits, below)) != 0;
  }

  __m256i bits;
};

enum class Scaling { none, constant, each };

template <char Kind, int Size, int Step, char To, Scaling How, bool Unpacks = false>
H5FEED_AVX2 bool fuse(const Cast& cast, const Packing& packing, const Loop& rows, const Loop& line,
                      const std::byte* from, std::byte* to, int64_t scale) {
  constexpr int64_t kOut = To == 'f' ? 4 : 2;
  const int64_t count = line.count;
  const bool streams = cast.streams();
  const Unpacker unpack(packing);
  constexpr bool kMayOverflow =
      How == Scaling::none && To != 'f' && (Size == 4 || (To == 'h' && Kind == 'u' && Size == 2));
  GreatestFinite greatest;
  for (int64_t row = 0; row < rows.count; ++row) {
    const std::byte* in = from + row * rows.src;
    std::byte* out = to + row * rows.dst;
    const int64_t first = How == Scaling::none ? 0 : scale + row * rows.scale;
    const float* offsets = reinterpret_cast<const float*>(cast.offsets) + first;
    const float* scales = reinterpret_cast<const float*>(cast.scales) + first;
    const __m256 offset = _mm256_set1_ps(How == Scaling::constant ? *offsets : 0);
    const __m256 factor = _mm256_set1_ps(How == Scaling::constant ? *scales : 0);
    const auto values = [&](int64_t i) H5FEED_AVX2 {
      __m256 loaded = load8<Kind, Size, Step>(in + i * Step * Size);
      if (Unpacks) loaded = unpack(loaded);
      if (kMayOverflow) greatest.add(loaded);
      if (How == Scaling::none) return loaded;
      if (How == Scaling::constant) return (loaded + offset) * factor;
      return (loaded + _mm256_loadu_ps(offsets + i)) * _mm256_loadu_ps(scales + i);
    };
    int64_t i = 0;
    // Streaming only pays where it fills whole cache lines.
    const auto address = reinterpret_cast<uintptr_t>(out);
    if (streams && address % kOut == 0 &&
        (count >= 512 || (address | uintptr_t(count * kOut)) % 64 == 0)) {
      i = int64_t(-address % (8 * kOut) / kOut);
      if (i != 0) store8<To, false>(out, values(0));
      for (; i + 8 <= count; i += 8) store8<To, true>(out + i * kOut, values(i));
    }
    for (; i + 8 <= count; i += 8) store8<To, false>(out + i * kOut, values(i));
    // The last eight overlap those before them, so no scalar loop is needed.
    if (i < count) store8<To, false>(out + (count - 8) * kOut, values(count - 8));
  }
  return kMayOverflow && greatest.reaches(To == 'h' ? kHalfOverflow : kBFloatOverflow);
}

template <char Kind, int Size, int Step, char To>
Fused by_scaling(const Cast& cast, const Loop& line) {
  if (cast.unpacked.size) {
    if constexpr (To == 'f' && Step == 1) {
      if (!cast.scales) return fuse<Kind, Size, Step, To, Scaling::none, true>;
      if (line.scale == 0) return fuse<Kind, Size, Step, To, Scaling::constant, true>;
    }
    return nullptr;
  }
  if (!cast.scales) return fuse<Kind, Size, Step, To, Scaling::none>;
  if (line.scale == 0) return fuse<Kind, Size, Step, To, Scaling::constant>;
  return line.scale == 1 ? fuse<Kind, Size, Step, To, Scaling::each> : nullptr;
}

template <char Kind, int Size, int Step>
Fused by_target(const Cast& cast, const Loop& line) {
  if (cast.to == Type{'f', 4}) return by_scaling<Kind, Size, Step, 'f'>(cast, line);
  if (cast.to == Type{'f', 2}) return by_scaling<Kind, Size, Step, 'h'>(cast, line);
  return cast.to.kind == 'B' ? by_scaling<Kind, Size, Step, 'B'>(cast, line) : nullptr;
}

template <char Kind, int Size, int Step = 1>
Fused by_source(const Cast& cast, const Loop& line) {
  if (!(cast.from == Type{Kind, Size})) return nullptr;
  if (line.src == Step * Size) return by_target<Kind, Size, Step>(cast, line);
  return line.src == -Step * Size ? by_target<Kind, Size, -Step>(cast, line) : nullptr;
}

}  // namespace

bool vector_loops() { return has_avx2 && wanted.load(std::memory_order_relaxed); }
void use_vector_loops(bool use) { wanted = use; }

Fused fused_kernel(const Cast& cast, const Packing& packing, const Loop& line) {
  if (!vector_loops() || cast.swapped || line.count < 8 || line.dst != cast.to.size ||
      (cast.scales && cast.scale_type.size != 4) || cast.unpacked.size > 4 ||
      packing.missing.size() > 2 || !packing.stored_limits.empty()) {
    return nullptr;
  }
  for (const auto find :
       {by_source<'u', 1>, by_source<'u', 1, 3>, by_source<'u', 1, 4>, by_source<'i', 2>,
        by_source<'u', 2>, by_source<'f', 2>, by_source<'f', 4>}) {
    if (const Fused kernel = find(cast, line)) return kernel;
  }
  return nullptr;
}

void stream(std::byte* to, const std::byte* from, size_t size) {
  size_t done = std::min(size, size_t(-reinterpret_cast<uintptr_t>(to) % 64));
  std::memcpy(to, from, done);
  for (; size - done >= 64; done += 64) {
    auto* target = reinterpret_cast<__m128i*>(to + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, load16(from + done + 16 * i));
  }
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace h5feed

#else

namespace h5feed {

bool vector_loops() { return false; }
void use_vector_loops(bool) {}
Fused fused_kernel(const Cast&, const Packing&, const Loop&) { return nullptr; }
void stream(std::byte* to, const std::byte* from, size_t size) { std::memcpy(to, from, size); }

}  // namespace h5feed

#endif
