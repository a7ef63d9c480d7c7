// Rotates, zooms and shifts, one line of the result at a time.
#include "resample/elements.h"
#include "resample/resample.h"

namespace h5feed {
namespace {

// A line of the result along the last of `Rank` warped axes. Its elements are found once for all
// the planes, which are the positions on the other axes, such as the channels.
template <size_t Rank>
struct Line {
  std::array<int64_t, Rank> lengths, strides;
  std::array<double, Rank> start, step;  // in the image
  int64_t first;                         // its place in the result
  int64_t size;                          // of the whole image
  std::vector<int64_t> planes{0};
  double fill;
};

template <class T, size_t Rank>
void nearest(const Line<Rank>& line, const T* from, T* to) {
  const T fill = from_sum<T>(Sum<T>(line.fill));
  for (int64_t i = 0; i < line.lengths.back(); ++i, to += line.strides.back()) {
    int64_t at = 0;
    bool is_inside = true;
    for (size_t axis = 0; axis < Rank; ++axis) {
      constexpr double kNoFraction = 0x1.8p52;
      const double position =
          line.start[axis] + double(i) * line.step[axis] + kNoFraction - kNoFraction;
      is_inside &= position >= 0 && position < double(line.lengths[axis]);
      at += int64_t(is_inside ? position : 0) * line.strides[axis];
    }
    for (const int64_t plane : line.planes)
      to[line.first + plane] = is_inside ? from[at + plane] : fill;
  }
}

template <class T, size_t Rank>
void linear(const Line<Rank>& line, const T* from, T* to) {
  using S = Sum<T>;
  for (int64_t i = 0; i < line.lengths.back(); ++i, to += line.strides.back()) {
    // The neighbours that lie inside the image. The fill gets the weight of the others.
    int64_t places[1 << Rank] = {0};
    S weights[1 << Rank] = {1}, outside = 0;
    size_t count = 1;
    for (size_t axis = 0; axis < Rank; ++axis) {
      const double position = std::clamp(line.start[axis] + double(i) * line.step[axis], -2.0,
                                         double(line.lengths[axis]));
      const int64_t low = int64_t(position + 2) - 2;
      const S upper = S(std::max(position - double(low), 0.0));
      const bool has_low = low >= 0 && low < line.lengths[axis],
                 has_high = low >= -1 && low + 1 < line.lengths[axis];
      for (size_t k = 0; k < count; ++k) {
        const S below = weights[k] * (1 - upper), above = weights[k] * upper;
        outside += (has_low ? 0 : below) + (has_high ? 0 : above);
        places[k + count] = places[k] + (low + 1) * line.strides[axis], weights[k + count] = above;
        places[k] += (low + !has_low) * line.strides[axis], weights[k] = has_low ? below : above;
      }
      count *= size_t(has_low + has_high);
    }
    for (const int64_t plane : line.planes) {
      S sum = outside > 0 ? outside * S(line.fill) : 0;
      for (size_t k = 0; k < count; ++k) sum += weights[k] * to_sum(from[places[k] + plane]);
      to[line.first + plane] = from_sum<T>(sum);
    }
  }
}

#ifdef __x86_64__
// Eight elements as floats, or `others` where they are not `wanted`.
template <class T>
H5FEED_AVX2 inline __m256 gathered(const T* from, __m256i places, __m256 wanted, __m256 others,
                                   int64_t size) {
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_mask_i32gather_ps(others, from, places, wanted, 4);
  } else {  // a gather takes four bytes, which must all lie inside the image
    const __m256i starts = _mm256_min_epi32(places, _mm256_set1_epi32(int32_t(size - 4)));
    __m256i words =
        _mm256_mask_i32gather_epi32(_mm256_setzero_si256(), reinterpret_cast<const int*>(from),
                                    starts, _mm256_castps_si256(wanted), 1);
    words = _mm256_srlv_epi32(words, _mm256_slli_epi32(_mm256_sub_epi32(places, starts), 3));
    return _mm256_blendv_ps(
        others, _mm256_cvtepi32_ps(_mm256_and_si256(words, _mm256_set1_epi32(255))), wanted);
  }
}

template <class T, size_t Rank, bool Linear>
H5FEED_AVX2 void with_vectors(const Line<Rank>& line, const T* from, T* to) {
  constexpr size_t kSides = Linear ? 2 : 1, kCorners = Linear ? 1 << Rank : 1;
  const __m256 zero = _mm256_setzero_ps(), one = _mm256_set1_ps(1),
               fill = _mm256_set1_ps(float(line.fill));
  for (int64_t i = 0; i < line.lengths.back(); i += 8) {
    __m256i places[kCorners] = {};
    __m256 weights[kCorners] = {one}, inside[kCorners] = {_mm256_cmp_ps(zero, zero, _CMP_EQ_OQ)};
#pragma GCC unroll 3
    for (size_t axis = 0; axis < Rank; ++axis) {
      const size_t count = Linear ? size_t{1} << axis : 1;
      const __m256 steps = _mm256_mul_ps(_mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7),
                                         _mm256_set1_ps(float(line.step[axis])));
      const __m256 position = _mm256_add_ps(
          _mm256_set1_ps(float(line.start[axis] + double(i) * line.step[axis])), steps);
      const __m256 low = _mm256_round_ps(
          position, (Linear ? _MM_FROUND_FLOOR : _MM_FROUND_NINT) | _MM_FROUND_NO_EXC);
      const __m256 upper = _mm256_sub_ps(position, low);
#pragma GCC unroll 2
      for (size_t nth = 1; nth <= kSides; ++nth) {
        const size_t side = kSides - nth;
        const __m256 at = side ? _mm256_add_ps(low, one) : low,
                     weight = side ? upper : _mm256_sub_ps(one, upper);
        const __m256 is_there =
            _mm256_and_ps(_mm256_cmp_ps(at, zero, _CMP_GE_OQ),
                          _mm256_cmp_ps(at, _mm256_set1_ps(float(line.lengths[axis])), _CMP_LT_OQ));
        const __m256i place = _mm256_mullo_epi32(_mm256_cvttps_epi32(at),
                                                 _mm256_set1_epi32(int32_t(line.strides[axis])));
#pragma GCC unroll 4
        for (size_t k = 0; k < count; ++k) {
          places[k + side * count] = _mm256_add_epi32(places[k], place);
          weights[k + side * count] = _mm256_mul_ps(weights[k], weight);
          inside[k + side * count] = _mm256_and_ps(inside[k], is_there);
        }
      }
    }
    for (const int64_t plane : line.planes) {
      __m256 sums = zero;
#pragma GCC unroll 8
      for (size_t k = 0; k < kCorners; ++k) {
        // A fill that has no weight is left out, because it may be NaN.
        const __m256 others =
            Linear ? _mm256_and_ps(fill, _mm256_cmp_ps(weights[k], zero, _CMP_GT_OQ)) : fill;
        const __m256 values =
            gathered(from, _mm256_add_epi32(places[k], _mm256_set1_epi32(int32_t(plane))),
                     inside[k], others, line.size);
        sums = Linear ? _mm256_add_ps(sums, _mm256_mul_ps(values, weights[k])) : values;
      }
      store_sums(sums, to + line.first + plane + i * line.strides.back(), line.strides.back(),
                 line.lengths.back() - i);
    }
  }
}
#endif

template <class T, size_t Rank>
void warp_lines(const Image& image, const Warp& how, bool is_linear, T* out) {
  Line<Rank> line{};
  line.size = 1, line.fill = how.fill;
  for (size_t axis = image.shape.size(), warped = Rank; axis-- > 0;
       line.size *= image.shape[axis]) {
    if (warped > 0 && how.axes[warped - 1] == int64_t(axis)) {
      --warped, line.lengths[warped] = image.shape[axis], line.strides[warped] = line.size;
      continue;
    }
    for (size_t inner = line.planes.size(), i = inner; i < inner * size_t(image.shape[axis]); ++i) {
      line.planes.push_back(line.planes[i - inner] + line.size);
    }
  }
  auto run = is_linear ? linear<T, Rank> : nearest<T, Rank>;
#ifdef __x86_64__
  if constexpr (kIsTuned<T>) {
    // A float has to hold a position with its fraction.
    const bool fits = line.size >= 4 && line.size < INT32_MAX &&
                      *std::max_element(line.lengths.begin(), line.lengths.end()) <= 1 << 14;
    if (vector_loops() && fits)
      run = is_linear ? with_vectors<T, Rank, true> : with_vectors<T, Rank, false>;
  }
#endif
  for (int64_t outer = 0; outer < (Rank == 3 ? line.lengths[0] : 1); ++outer) {
    for (int64_t row = 0; row < line.lengths[Rank - 2]; ++row) {
      line.first = outer * line.strides[0] + row * line.strides[Rank - 2];
      for (size_t axis = 0; axis < Rank; ++axis) {
        const auto& factors = how.matrix[axis];
        line.start[axis] =
            how.offset[axis] + double(outer) * factors[0] + double(row) * factors[Rank - 2];
        line.step[axis] = factors[Rank - 1];
      }
      run(line, reinterpret_cast<const T*>(image.data), out);
    }
  }
}

}  // namespace

void warp(const Image& image, const Warp& how, bool linear, std::byte* out) {
  with_type(image.type, [&](auto example) {
    using T = decltype(example);
    (how.axes.size() == 2 ? warp_lines<T, 2> : warp_lines<T, 3>)(image, how, linear,
                                                                 reinterpret_cast<T*>(out));
  });
}

}  // namespace h5feed
