// A selection says which elements of an array a sample holds, one output axis at a time. This file
// splits one axis of it at the borders of the chunks.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <vector>

#include "convert/cast.h"

namespace h5feed {

using Numbers = std::vector<int64_t>;

// A number that is the same for all samples, or that each sample has for itself.
class PerSample {
 public:
  PerSample(int64_t shared = 0) : shared_(shared) {}
  // Numbers that are all equal become one, which lets the planner share its work between samples.
  explicit PerSample(Numbers each) : shared_(each.empty() ? 0 : each[0]) {
    const auto differs = [first = shared_](int64_t number) { return number != first; };
    if (std::any_of(each.begin(), each.end(), differs)) each_ = std::move(each);
  }

  // Calls `make` with the number of each sample.
  template <class Make>
  static PerSample of(int64_t count, Make make) {
    Numbers each(size_t(count), 0);
    for (int64_t sample = 0; sample < count; ++sample) each[size_t(sample)] = make(sample);
    return PerSample(std::move(each));
  }

  // Calls `make` with the parts' numbers for each sample, or only once if none of them varies.
  template <class Make, class... Parts>
  static PerSample combine(Make make, const Parts&... parts) {
    const auto count = int64_t(std::max({parts.each_.size()...}));
    if (count == 0) return make(parts.shared_...);
    return of(count, [&](int64_t sample) { return make(parts[sample]...); });
  }

  bool varies() const { return !each_.empty(); }
  bool is(int64_t number) const { return !varies() && shared_ == number; }
  // Only if it varies.
  const Numbers& each() const { return each_; }
  int64_t operator[](int64_t sample) const { return varies() ? each_[size_t(sample)] : shared_; }
  int64_t largest() const {
    return varies() ? *std::max_element(each_.begin(), each_.end()) : shared_;
  }

  PerSample take(const Numbers& samples) const {
    if (!varies()) return *this;
    return of(int64_t(samples.size()), [&](int64_t i) { return (*this)[samples[size_t(i)]]; });
  }

 private:
  int64_t shared_;
  Numbers each_;
};

// Each distinct label among `count`, in rising order, with the samples that have it.
std::vector<std::pair<int64_t, Numbers>> groups(const PerSample& labels, int64_t count);

// src/h5feed/layout/selection.py describes these fields. A length of -1 is the array's own.
struct AxisSelection {
  Numbers axes;
  PerSample length{-1}, start, step{1};
  std::shared_ptr<const Numbers> points;
  int64_t points_pitch = 0;  // from one sample's points to the next one's; 0 if they share them
  PerSample low, high{INT64_MAX};
  bool edge = false;
  PerSample scale_step;
  PerSample pitch{};  // the elements of the output from one position to the next, or 0 for C order

  // Whether samples differ in more than where they start.
  bool reshapes() const {
    return length.varies() || step.varies() || points_pitch || low.varies() || high.varies() ||
           scale_step.varies() || pitch.varies();
  }
  AxisSelection take(const Numbers& samples) const;
};

// How one axis of an array is divided into chunks. An array without chunks is one chunk.
struct GridAxis {
  int64_t extent;  // of the array
  int64_t chunk;   // the extent of a chunk
  int64_t stride;  // in bytes, within a chunk
  int64_t pitch;   // in chunk numbers
  // Where a source stands in a virtual array, `extent` is the virtual array's, and this is added to
  // a position to give the source's.
  int64_t shift = 0;
  // The cells of a virtual array differ in extent. Each starts at one of these, and so does the
  // end.
  View<int64_t> borders{};

  struct Place {
    int64_t chunk, offset;
    int64_t border;  // the first position past this chunk
  };

  Place place(int64_t position) const {
    if (borders.data) {
      const int64_t* next =
          std::upper_bound(borders.data, borders.data + borders.size - 1, position);
      return {next - 1 - borders.data, position - next[-1], *next};
    }
    const int64_t own = position + shift, number = own < chunk ? 0 : own / chunk;
    return {number, own - number * chunk, std::min((number + 1) * chunk - shift, extent)};
  }
};

// The part of one axis selection that lies in one chunk, or in the padding. The numbers of one
// segment from each axis add up to those of a box.
struct Segment {
  static constexpr int64_t kPadding = -1;

  int64_t chunk;
  int64_t src;
  int64_t first;  // the position on the output axis of the element at `src`
  Loop loop;      // its `dst` is 1 or -1: the direction along the output axis
};

// Owns the lists that loops point to.
using Lists = std::list<std::vector<Loop::Step>>;

struct Split {
  std::vector<Segment> segments;
  int64_t length = 0;
  int64_t lowest = 0, highest = 0;  // the positions that it reaches, if it is on one array axis
};

// With `within`, it splits only the elements of that segment, which came from a coarser grid.
void split(const AxisSelection& selection, int64_t sample, const std::vector<GridAxis>& grid,
           Lists& lists, Split& result, const Segment* within = nullptr);

}  // namespace h5feed
