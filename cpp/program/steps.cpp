#include "program/steps.h"

#include <array>
#include <cmath>
#include <utility>

#include "runtime/error.h"

namespace h5feed {
namespace {

constexpr int64_t kMostChannels = 8, kLongestRepeated = 1 << 16;

int64_t moved(int64_t start, int64_t steps, int64_t step) {
  int64_t result = 0;
  require(!__builtin_mul_overflow(steps, step, &result) &&
              !__builtin_add_overflow(start, result, &result) && result > -kMaxSize &&
              result < kMaxSize,
          "a position does not fit in 62 bits");
  return result;
}

// As torchvision draws it: the start and the length on each of two axes.
std::array<int64_t, 4> drawn_box(const Step& step, const Draws& draws, int64_t slot, int64_t height,
                                 int64_t width) {
  constexpr int64_t kAttempts = 10;
  const std::vector<double>& ranges = step.ranges;
  const auto draw = [&](int64_t nth) { return draws.at(slot, step.column + nth); };
  const auto rounded = [](double length) {
    return int64_t(std::nearbyint(std::min(length, 0x1p60)));
  };
  for (int64_t i = 0; i < kAttempts; ++i) {
    const double area = double(height) * double(width) *
                        (ranges.at(0) + draw(2 + 2 * i) * (ranges.at(1) - ranges[0]));
    const double ratio = ranges.at(2) * std::pow(ranges.at(3) / ranges[2], draw(3 + 2 * i));
    const int64_t h = rounded(std::sqrt(area / ratio)), w = rounded(std::sqrt(area * ratio));
    if (h <= 0 || h > height || w <= 0 || w > width) continue;
    return {int64_t(draw(0) * double(height - h + 1)), h, int64_t(draw(1) * double(width - w + 1)),
            w};
  }
  const int64_t h = std::clamp<int64_t>(rounded(double(width) / ranges[2]), 1, height);
  const int64_t w = std::clamp<int64_t>(rounded(double(height) * ranges[3]), 1, width);
  return {(height - h) / 2, h, (width - w) / 2, w};
}

}  // namespace

void repeat_scales(Read& read, std::list<std::vector<std::byte>>& kept) {
  std::vector<AxisSelection>& axes = read.selection;
  if (read.casts.size() != 1 || axes.size() < 2 || !read.scale_start.is(0)) return;
  Cast& cast = read.casts[0];
  const int64_t channels = cast.scale_count, length = axes.end()[-2].length.largest();
  const auto is_unscaled = [](const AxisSelection& axis) { return axis.scale_step.is(0); };
  if (channels < 2 || channels >= kMostChannels || length < 2 || length > kLongestRepeated ||
      !axes.back().length.is(channels) || !axes.back().scale_step.is(1) ||
      !std::all_of(axes.begin(), axes.end() - 1, is_unscaled)) {
    return;
  }
  const auto repeated = [&](const std::byte* values, int64_t size) {
    std::vector<std::byte>& all = kept.emplace_back(size_t(length * channels * size));
    for (int64_t i = 0; i < length; ++i)
      std::copy_n(values, channels * size, all.data() + i * channels * size);
    return all.data();
  };
  cast.offsets = repeated(cast.offsets, cast.scale_type.size),
  cast.scales = repeated(cast.scales, cast.scale_type.size);
  if (cast.fill_count > 1) cast.fill = repeated(cast.fill, cast.to.size), cast.fill_count *= length;
  cast.scale_count *= length;
  axes.end()[-2].scale_step = channels;
}

Transforming::Transforming(std::vector<AxisSelection> selection, size_t hidden,
                           const Numbers& slots)
    : hidden_(hidden), slots_(slots) {
  require(hidden <= selection.size(), "too many axes are hidden");
  axes_.reserve(selection.size());
  for (AxisSelection& each : selection) {
    each.high = each.length;
    PerSample points_start = each.points ? std::exchange(each.start, 0) : 0;
    if (each.points) each.step = 1;
    axes_.push_back({std::move(each), std::move(points_start), int64_t(axes_.size())});
  }
}

void Transforming::refuse(const Step& step, int64_t sample) const {
  Numbers shape;
  for (size_t i = hidden_; i < axes_.size(); ++i)
    shape.push_back(axes_[i].selection.length[sample]);
  throw ShapeError(step.transform, slots_[size_t(sample)], std::move(shape));
}

void Transforming::move(AxisSelection& axis, const PerSample& steps) {
  axis.start = PerSample::combine(moved, axis.start, steps, axis.step);
  if (!axis.scale_step.is(0))
    scale_start_ = PerSample::combine(moved, scale_start_, steps, axis.scale_step);
}

void Transforming::narrow(AxisSelection& axis, const PerSample& offset, const PerSample& size) {
  axis.low = PerSample::combine(
      [](int64_t low, int64_t by) { return std::max<int64_t>(low - by, 0); }, axis.low, offset);
  axis.high = PerSample::combine(
      [](int64_t high, int64_t by, int64_t most) { return std::min(high - by, most); }, axis.high,
      offset, size);
  move(axis, offset);
  axis.length = size;
}

void Transforming::crop(const Step& step, const Draws& draws, int64_t size) {
  AxisSelection& axis = at(step.axes.at(0)).selection;
  const int64_t inner = size - 2 * step.padding, unit = step.unit;
  PerSample offset = -step.padding * unit;
  if (step.place == Step::Place::random) {
    offset = PerSample::of(count(), [&](int64_t i) {
      const auto choices = double(std::max<int64_t>(axis.length[i] / unit + 1 - inner, 1));
      return (int64_t(draws.at(slots_[size_t(i)], step.column) * choices) - step.padding) * unit;
    });
  } else if (step.place == Step::Place::center) {
    offset = PerSample::combine(
        [&](int64_t length) { return ((length / unit - inner) / 2 - step.padding) * unit; },
        axis.length);
  }
  narrow(axis, offset, times(size, unit));
}

void Transforming::box(const Step& step, const Draws& draws) {
  AxisSelection &rows = at(step.axes.at(0)).selection, &columns = at(step.axes.at(1)).selection;
  std::vector<std::array<int64_t, 4>> boxes;
  for (int64_t i = 0; i < count(); ++i) {
    const int64_t height = rows.length[i] / step.unit, width = columns.length[i] / step.unit;
    if (height == 0 || width == 0) refuse(step, i);
    boxes.push_back(drawn_box(step, draws, slots_[size_t(i)], height, width));
  }
  const auto each = [&](size_t nth) {
    return PerSample::of(count(), [&](int64_t i) { return boxes[size_t(i)][nth] * step.unit; });
  };
  narrow(rows, each(0), each(1)), narrow(columns, each(2), each(3));
}

void Transforming::turn(const Step& step, const Draws& draws) {
  require(count() == 1, "samples are turned one by one");
  const auto turns = int(4 * draws.at(slots_[0], step.column));
  Axis &first = at(step.axes.at(0)), &second = at(step.axes.at(1));
  reverse(first.selection, turns >= 2), reverse(second.selection, turns == 1 || turns == 2);
  if (turns % 2) std::swap(first, second);
}

void Transforming::insert(int64_t axis) {
  require(axis >= 0 && hidden_ + size_t(axis) <= axes_.size(), "no such axis");
  AxisSelection added;
  added.length = added.high = 1, added.step = 0;
  axes_.insert(axes_.begin() + std::ptrdiff_t(hidden_) + axis, {added, 0, -1});
}

void Transforming::flip(const Step& step, const Draws& draws) {
  const auto is_chosen = [&](int64_t i) {
    return draws.at(slots_[size_t(i)], step.column) < step.probability;
  };
  reverse(at(step.axes.at(0)).selection, PerSample::of(count(), is_chosen));
}

void Transforming::reverse(AxisSelection& axis, const PerSample& chosen) {
  const auto bound = [](int64_t flips, int64_t length, int64_t own, int64_t other) {
    return flips ? length - other : own;
  };
  const auto turned = [](int64_t flips, int64_t stride) { return flips ? -stride : stride; };
  const PerSample low =
      std::exchange(axis.low, PerSample::combine(bound, chosen, axis.length, axis.low, axis.high));
  axis.high = PerSample::combine(bound, chosen, axis.length, axis.high, low);
  move(axis, PerSample::combine([](int64_t flips, int64_t length) { return flips * (length - 1); },
                                chosen, axis.length));
  axis.step = PerSample::combine(turned, chosen, axis.step);
  if (!axis.scale_step.is(0)) axis.scale_step = PerSample::combine(turned, chosen, axis.scale_step);
}

void Transforming::permute(const Step& step) {
  require(hidden_ + step.axes.size() == axes_.size(),
          "a permutation has other axes than its sample");
  std::vector<Axis> shown;
  for (const int64_t axis : step.axes) shown.push_back(std::move(at(axis)));
  std::move(shown.begin(), shown.end(), axes_.begin() + std::ptrdiff_t(hidden_));
}

void Transforming::scale(const Step& step) {
  const auto rank = int64_t(step.shape.size());
  for (int64_t back = 1; back <= std::min(rank, int64_t(axes_.size() - hidden_)); ++back) {
    const int64_t extent = step.shape.end()[-back];
    const PerSample& length = axes_.end()[-back].selection.length;
    for (int64_t i = 0; i < count() && extent != 1; ++i) {
      if (length[i] != extent && length[i] != 1) refuse(step, i);
    }
  }
  while (int64_t(axes_.size() - hidden_) < rank) insert(0);
  for (int64_t back = 1, stride = 1; back <= rank; ++back) {
    const int64_t extent = step.shape.end()[-back];
    if (extent == 1) continue;
    // A single element is repeated.
    AxisSelection& axis = axes_.end()[-back].selection;
    const auto bound = [=](int64_t length, int64_t own) {
      return length == 1 ? std::clamp<int64_t>(own, 0, 1) * extent : own;
    };
    axis.step = PerSample::combine(
        [](int64_t length, int64_t own) { return length == 1 ? 0 : own; }, axis.length, axis.step);
    axis.low = PerSample::combine(bound, axis.length, axis.low);
    axis.high = PerSample::combine(bound, axis.length, axis.high);
    axis.length = extent, axis.scale_step = std::exchange(stride, times(stride, extent));
  }
}

void Transforming::agree(const Step& step, const Draws& draws) {
  require(
      draws.lengths && step.column >= 0 && step.column + int64_t(step.axes.size()) <= draws.width,
      "a step has no draw");
  for (int64_t i = 0; i < count(); ++i) {
    int64_t* const used = draws.lengths + slots_[size_t(i)] * draws.width + step.column;
    for (size_t nth = 0; nth < step.axes.size(); ++nth) {
      const int64_t length = at(step.axes[nth]).selection.length[i];
      if (length % step.unit || (used[nth] >= 0 && used[nth] != length / step.unit))
        refuse(step, i);
      used[nth] = length / step.unit;
    }
  }
}

void Transforming::apply(const Step& step, const Draws& draws, int64_t longest) {
  switch (step.kind) {
    case Step::Kind::crop:
      return crop(step, draws, step.size == Step::kLongest ? longest : step.size);
    case Step::Kind::flip:
      return flip(step, draws);
    case Step::Kind::permute:
      return permute(step);
    case Step::Kind::scale:
      return scale(step);
    case Step::Kind::agree:
      return agree(step, draws);
    case Step::Kind::box:
      return box(step, draws);
    case Step::Kind::turn:
      return turn(step, draws);
    case Step::Kind::insert:
      return insert(step.axes.at(0));
    case Step::Kind::resize:
    case Step::Kind::warp:
      require(false, "resampling is the first step of a pass");
  }
}

void Transforming::pick_points(Axis& axis) const {
  AxisSelection& own = axis.selection;
  require(!own.length.varies() && own.points_pitch == 0, "a list of points has one length");
  const auto width = int64_t(own.axes.size()), length = own.length[0];
  const int64_t listed = width ? int64_t(own.points->size()) / width : 0;
  const bool varies = own.start.varies() || own.step.varies();
  Numbers points;
  for (int64_t sample = 0; sample < (varies ? count() : 1); ++sample) {
    for (int64_t i = 0; i < length; ++i) {
      // Whatever lies outside the list is padding, so any point will do for it.
      const int64_t nth =
          std::max<int64_t>(std::min(own.start[sample] + i * own.step[sample], listed - 1), 0);
      for (int64_t k = 0; k < width; ++k)
        points.push_back(listed ? (*own.points)[size_t(nth * width + k)] : 0);
    }
  }
  own.points = std::make_shared<const Numbers>(std::move(points));
  own.points_pitch = varies ? length * width : 0;
  own.start = std::move(axis.points_start), own.step = 1;
}

std::vector<AxisSelection> Transforming::finish(Numbers& origins, PerSample& scale_start) {
  std::vector<AxisSelection> selection;
  selection.reserve(axes_.size());
  origins.clear();
  for (Axis& axis : axes_) {
    AxisSelection& own = axis.selection;
    if (own.points) pick_points(axis);
    // The planner is quicker if it need not look for padding.
    const auto is_short = [](int64_t high, int64_t length) { return high < length; };
    if (PerSample::combine(is_short, own.high, own.length).is(0)) own.high = INT64_MAX;
    selection.push_back(std::move(own)), origins.push_back(axis.origin);
  }
  scale_start = std::move(scale_start_);
  return selection;
}

}  // namespace h5feed
