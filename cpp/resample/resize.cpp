// Resizes from the outermost axis inwards, one slice of the result at a time, so that what lies
// between two axes stays in the CPU's cache.
#include "resample/elements.h"
#include "resample/resample.h"

namespace h5feed {
namespace {

// With fewer elements inside an axis than this, its loop runs along the axis itself.
constexpr int64_t kLongSlice = 16;

// An axis, or several that follow one another and keep their lengths.
struct Axis {
  int64_t from, to;                      // its lengths
  int64_t from_slice = 1, to_slice = 1;  // the elements inside it
};

// Leaves out the last axes that keep their lengths, which are the slice of the one before.
std::vector<Axis> axes_of(const std::vector<int64_t>& from, const std::vector<int64_t>& to) {
  std::vector<Axis> axes;
  int64_t from_slice = 1, to_slice = 1;
  for (size_t i = from.size(); i-- > 0; from_slice *= from[i], to_slice *= to[i]) {
    if (from[i] != to[i] || !axes.empty())
      axes.insert(axes.begin(), {from[i], to[i], from_slice, to_slice});
  }
  if (axes.empty()) axes.push_back({1, 1, from_slice, to_slice});
  return axes;
}

// Nearest

template <int64_t Size>
void pick_slices(const std::byte* from, const std::vector<int64_t>& picks, int64_t size,
                 std::byte* to) {
  if (Size) size = Size;
  for (const int64_t pick : picks) std::memcpy(to, from + pick * size, size_t(size)), to += size;
}

class Nearest {
 public:
  Nearest(std::vector<Axis> axes, int64_t itemsize) : axes_(std::move(axes)), itemsize_(itemsize) {
    for (const Axis& axis : axes_) {
      const double scale = float(axis.from) / float(axis.to);  // rounded as torch rounds it
      std::vector<int64_t>& picks = picks_.emplace_back(size_t(axis.to));
      for (int64_t i = 0; i < axis.to; ++i) {
        picks[size_t(i)] = axis.from == axis.to
                               ? i
                               : std::min(int64_t(float((double(i) + 0.5) * scale)), axis.from - 1);
      }
    }
  }

  void run(size_t level, const std::byte* from, std::byte* to) const {
    const int64_t size = axes_[level].from_slice * itemsize_;
    if (level + 1 == axes_.size()) {
      const auto pick = size == 1   ? pick_slices<1>
                        : size == 2 ? pick_slices<2>
                        : size == 3 ? pick_slices<3>
                        : size == 4 ? pick_slices<4>
                        : size == 8 ? pick_slices<8>
                                    : pick_slices<0>;
      return pick(from, picks_[level], size, to);
    }
    for (const int64_t pick : picks_[level])
      run(level + 1, from + pick * size, to), to += axes_[level].to_slice * itemsize_;
  }

 private:
  const std::vector<Axis> axes_;
  const int64_t itemsize_;
  std::vector<std::vector<int64_t>> picks_;
};

// Linear

// For each position of the result, the neighbouring positions that it is a weighted sum of. They
// are torch's, those without weight included, so that NaN spreads as far as it does there.
template <class S>
struct Taps {
  explicit Taps(const Axis& axis) {
    const S scale = S(axis.from) / S(axis.to);
    most = axis.from == axis.to ? 1 : axis.from < axis.to ? 2 : 2 * int64_t(std::ceil(scale)) + 2;
    weights.assign(size_t(axis.to * most), S(-0.0));
    for (int64_t i = 0; i < axis.to; ++i) {
      S* const own = &weights[size_t(i * most)];
      // Far along an axis, a float no longer holds a fraction.
      const double exact = double(axis.from) / double(axis.to) * (double(i) + 0.5);
      const double centre =
          axis.from < 4096 && axis.to < 4096 ? double(scale * (S(i) + S(0.5))) : exact;
      int64_t first = i, count = 1;
      if (axis.from == axis.to) {
        own[0] = 1;
      } else if (axis.from < axis.to) {
        const double position = std::max(centre - 0.5, 0.0);
        first = std::min(int64_t(position), axis.from - 1),
        count = std::min<int64_t>(axis.from - first, 2);
        if (count == 2) own[1] = S(position - double(first));
        own[0] = 1 - own[1];
      } else {
        first = std::max<int64_t>(int64_t(centre - scale + 0.5), 0);
        count = std::min(std::min(int64_t(centre + scale + 0.5), axis.from) - first, most);
        double total = 0;
        for (int64_t k = 0; k < count; ++k) {
          total += own[k] =
              S(std::max(1 - std::fabs(double(first + k) + 0.5 - centre) / scale, 0.0));
        }
        for (int64_t k = 0; k < count; ++k) own[k] = S(own[k] / total);
      }
      firsts.push_back(first), counts.push_back(count);
    }
  }

  int64_t most;
  std::vector<int64_t> firsts, counts;
  std::vector<S> weights;  // `most` for each position, of which those past its count are -0
};

// A weighted sum of `count` slices that follow one another.
template <class From, class To>
void blend(const From* __restrict from, const Sum<From>* weights, int64_t count, int64_t size,
           To* __restrict to) {
  using S = Sum<From>;
  const S a = weights[0], b = count > 1 ? weights[1] : 0, c = count > 2 ? weights[2] : 0;
  if (count == 2) {
    for (int64_t i = 0; i < size; ++i)
      to[i] = from_sum<To>(a * to_sum(from[i]) + b * to_sum(from[size + i]));
    return;
  }
  if (count == 3) {
    for (int64_t i = 0; i < size; ++i) {
      to[i] = from_sum<To>(a * to_sum(from[i]) + b * to_sum(from[size + i]) +
                           c * to_sum(from[2 * size + i]));
    }
    return;
  }
  constexpr int64_t kBlock = 512;
  for (int64_t start = 0; start < size; start += kBlock) {
    S sums[kBlock];
    const int64_t length = std::min(size - start, kBlock);
    for (int64_t i = 0; i < length; ++i) sums[i] = a * to_sum(from[start + i]);
    for (int64_t k = 1; k < count; ++k) {
      for (int64_t i = 0; i < length; ++i)
        sums[i] += weights[k] * to_sum(from[k * size + start + i]);
    }
    for (int64_t i = 0; i < length; ++i) to[start + i] = from_sum<To>(sums[i]);
  }
}

#ifdef __x86_64__
// The taps of a line, for eight elements of the result at a time. The elements that those eight
// need usually lie close together, so one or two loads and a shuffle do the work of a gather.
struct Line {
  Line() = default;
  Line(const Axis& axis, const Taps<float>& taps)
      : size(axis.to * axis.to_slice),
        stride(axis.to_slice),
        count(*std::max_element(taps.counts.begin(), taps.counts.end())) {
    const int64_t padded = (size + 7) / 8 * 8;
    offsets.assign(size_t(padded), 0), weights.assign(size_t(padded * count), -0.0f);
    for (int64_t position = 0, i = 0; position < axis.to; ++position) {
      for (int64_t inner = 0; inner < stride; ++inner, ++i) {
        const int64_t first = taps.firsts[size_t(position)] * stride;
        if (i % 8 == 0) starts.push_back(first);
        reach = std::max(reach, offsets[size_t(i)] = int32_t(first + inner - starts.back()));
        for (int64_t k = 0; k < count; ++k) {
          weights[size_t((i / 8 * count + k) * 8 + i % 8)] =
              taps.weights[size_t(position * taps.most + k)];
        }
      }
    }
  }

  template <class T, int Loads>
  H5FEED_AVX2 void run(const float* from, T* to) const {
    const float* weight = weights.data();
    const int64_t* const firsts = starts.data();
    const int32_t* const places = offsets.data();
    const int64_t length = size, taps = count, step = stride;
    for (int64_t i = 0; i < length; i += 8) {
      const __m256i picks = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(places + i));
      const __m256 is_far = _mm256_castsi256_ps(_mm256_slli_epi32(picks, 28));
      const float* tap = from + firsts[i / 8];
      __m256 sums = _mm256_setzero_ps();
      for (int64_t k = 0; k < taps; ++k, tap += step, weight += 8) {
        __m256 values = Loads ? _mm256_permutevar8x32_ps(_mm256_loadu_ps(tap), picks)
                              : _mm256_i32gather_ps(tap, picks, 4);
        if (Loads == 2)
          values = _mm256_blendv_ps(
              values, _mm256_permutevar8x32_ps(_mm256_loadu_ps(tap + 8), picks), is_far);
        const __m256 factors = _mm256_loadu_ps(weight);
        // A tap that only fills the table must not let a NaN through.
        if (std::is_same_v<T, float>)
          values = _mm256_blendv_ps(values, _mm256_setzero_ps(), factors);
        sums = _mm256_add_ps(sums, _mm256_mul_ps(values, factors));
      }
      store_sums(sums, to + i, 1, length - i);
    }
  }

  int64_t size = 0, stride = 0, count = 0;
  int32_t reach = 0;
  std::vector<int64_t> starts;   // for each eight
  std::vector<int32_t> offsets;  // from there, for each element's first tap
  std::vector<float> weights;
};
#endif

template <class T>
class Linear {
  using S = Sum<T>;

 public:
  explicit Linear(std::vector<Axis> axes)
      : axes_(std::move(axes)), taps_(axes_.begin(), axes_.end()) {
    const Axis& last = axes_.back();
    // The loop along a line reads a little past its end.
    const int64_t spare =
        last.to_slice < kLongSlice ? (taps_.back().most + 1) * last.to_slice + 16 : 0;
    for (size_t level = 0; level + 1 < axes_.size(); ++level) {
      const Axis& axis = axes_[level];
      slices_.emplace_back(axis.from == axis.to ? 0 : size_t(axis.from_slice + spare));
    }
#ifdef __x86_64__
    if constexpr (kIsTuned<T>) {
      if (!spare || !vector_loops() || last.from * last.from_slice >= INT32_MAX) return;
      line_ = Line(last, taps_.back());
      widened_.resize(size_t(last.from * last.from_slice + spare));
    }
#endif
  }

  // `is_slice` says that `from` lies in one of `slices_`.
  template <class From>
  void run(size_t level, const From* from, T* to, bool is_slice) {
    const Axis& axis = axes_[level];
    const bool is_last = level + 1 == axes_.size();
    if (is_last && axis.to_slice < kLongSlice) return run_line(from, to, is_slice);
    const Taps<S>& taps = taps_[level];
    for (size_t i = 0; i < size_t(axis.to); ++i, to += axis.to_slice) {
      const From* const first = from + taps.firsts[i] * axis.from_slice;
      const S* const weights = &taps.weights[i * size_t(taps.most)];
      if (is_last) {
        blender<From, T>()(first, weights, taps.counts[i], axis.from_slice, to);
      } else if (axis.from == axis.to) {
        run(level + 1, first, to, is_slice);
      } else {
        blender<From, S>()(first, weights, taps.counts[i], axis.from_slice, slices_[level].data());
        run(level + 1, slices_[level].data(), to, true);
      }
    }
  }

 private:
  template <class From, class To>
  static auto blender() {
    if constexpr (kIsTuned<T>) return best<blend<From, To>>();
    return blend<From, To>;
  }

  template <class From>
  void run_line(const From* from, T* to, [[maybe_unused]] bool is_slice) {
    const Axis& axis = axes_.back();
#ifdef __x86_64__
    if constexpr (kIsTuned<T>) {
      if (line_.size) {
        const float one = 1,
                    *floats = is_slice ? reinterpret_cast<const float*>(from) : widened_.data();
        if (!is_slice)
          blender<From, float>()(from, &one, 1, axis.from * axis.from_slice, widened_.data());
        return line_.reach < 8    ? line_.run<T, 1>(floats, to)
               : line_.reach < 16 ? line_.run<T, 2>(floats, to)
                                  : line_.run<T, 0>(floats, to);
      }
    }
#endif
    const Taps<S>& taps = taps_.back();
    for (size_t i = 0; i < size_t(axis.to); ++i) {
      const From* const first = from + taps.firsts[i] * axis.from_slice;
      const S* const weights = &taps.weights[i * size_t(taps.most)];
      for (int64_t inner = 0; inner < axis.to_slice; ++inner) {
        S sum = 0;
        for (int64_t k = 0; k < taps.counts[i]; ++k)
          sum += weights[k] * to_sum(first[k * axis.from_slice + inner]);
        *to++ = from_sum<T>(sum);
      }
    }
  }

  const std::vector<Axis> axes_;
  const std::vector<Taps<S>> taps_;
  std::vector<std::vector<S>> slices_;  // for each axis, the blend that is being resized further
#ifdef __x86_64__
  Line line_;
  std::vector<float> widened_;
#endif
};

}  // namespace

void resize(const Image& image, const std::vector<int64_t>& shape, bool linear, std::byte* out) {
  std::vector<Axis> axes = axes_of(image.shape, shape);
  if (!linear || shape == image.shape)
    return Nearest(std::move(axes), image.type.size).run(0, image.data, out);
  with_type(image.type, [&](auto example) {
    using T = decltype(example);
    Linear<T>(std::move(axes))
        .run(0, reinterpret_cast<const T*>(image.data), reinterpret_cast<T*>(out), false);
  });
}

}  // namespace h5feed
