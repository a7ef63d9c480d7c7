#include "plan/selection.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "runtime/error.h"
#include "runtime/sort.h"

namespace h5feed {
namespace {

// Splits the output positions from `low` to `high`, which take evenly spaced elements.
void split_steps(int64_t start, int64_t step, int64_t low, int64_t high, bool edge,
                 const GridAxis& axis, Split& result) {
  const int64_t count = high - low, direction = step < 0 ? -1 : 1;
  const int64_t first = step < 0 ? high - 1 : low;  // the source is always walked forwards
  times(high - 1, std::abs(step));
  result.lowest = start + first * step;
  step = count > 1 ? std::abs(step) : 1;
  result.highest = result.lowest + (count - 1) * step;
  for (int64_t i = 0, steps = 0; i < count; i += steps) {
    const int64_t wanted = result.lowest + i * step;
    const int64_t position = std::max<int64_t>(std::min(wanted, axis.extent - 1), 0);
    const bool inside = wanted >= 0 && wanted < axis.extent;
    const GridAxis::Place place = axis.place(position);
    const int64_t border = inside ? place.border : 0;
    steps = count - i;
    if ((inside || wanted < 0) && result.highest >= border)
      steps = (border - 1 - wanted) / step + 1;
    result.segments.push_back({inside || edge ? place.chunk * axis.pitch : Segment::kPadding,
                               place.offset * axis.stride,
                               first + i * direction,
                               {steps, inside && steps > 1 ? step * axis.stride : 0, direction}});
  }
}

// Splits the output positions that `wanted` steps through, from `first` on.
void split_points(const AxisSelection& selection, int64_t sample, int64_t first, const Loop& wanted,
                  const std::vector<GridAxis>& grid, Lists& lists, Split& result) {
  struct Point {
    int64_t chunk, src, index;
  };
  std::vector<Point> points;
  points.reserve(size_t(wanted.count));
  const int64_t* const coordinates = selection.points->data() + sample * selection.points_pitch;
  int64_t stride = 1;
  result.lowest = INT64_MAX, result.highest = INT64_MIN;
  for (int64_t step = 0; step < wanted.count; ++step) {
    const int64_t i = first + wanted.index_at(step);
    const int64_t* coordinate = coordinates + i * int64_t(selection.axes.size());
    Point point{0, 0, i};
    bool inside = true;
    for (const int64_t number : selection.axes) {
      const GridAxis& axis = grid[size_t(number)];
      const int64_t asked = selection.start[sample] + *coordinate++;
      const int64_t position = std::max<int64_t>(std::min(asked, axis.extent - 1), 0);
      const GridAxis::Place place = axis.place(position);
      inside = inside && axis.extent > 0 && (selection.edge || position == asked);
      point.chunk += place.chunk * axis.pitch;
      point.src += place.offset * axis.stride;
      stride = std::max(stride, axis.stride);
      result.lowest = std::min(result.lowest, asked);
      result.highest = std::max(result.highest, asked);
    }
    points.push_back(inside ? point : Point{Segment::kPadding, 0, i});
  }
  const auto before = [](const Point& a, const Point& b) {
    return std::tie(a.chunk, a.src) < std::tie(b.chunk, b.src);
  };
  if (!std::is_sorted(points.begin(), points.end(), before)) {
    std::sort(points.begin(), points.end(), before);
  }
  std::vector<Loop::Step>& list = lists.emplace_back();
  list.reserve(points.size());
  for (const Point& point : points) list.push_back({point.src, point.index});
  for (size_t i = 0, stop = 0; i < points.size(); i = stop) {
    const int64_t gap = i + 1 < points.size() ? points[i + 1].src - points[i].src : 0;
    bool even = true;
    for (stop = i + 1; stop < points.size() && points[stop].chunk == points[i].chunk; ++stop) {
      even = even && points[stop].src - points[stop - 1].src == gap &&
             points[stop].index == points[stop - 1].index + 1;
    }
    result.segments.push_back(
        {points[i].chunk,
         points[i].src,
         points[i].index,
         {int64_t(stop - i), even ? gap : stride, 1, 0, even ? nullptr : &list[i]}});
  }
}

}  // namespace

std::vector<std::pair<int64_t, Numbers>> groups(const PerSample& labels, int64_t count) {
  std::vector<std::pair<int64_t, Numbers>> found;
  if (!labels.varies()) {
    Numbers& all = found.emplace_back(labels[0], Numbers(size_t(count))).second;
    std::iota(all.begin(), all.end(), 0);
    return found;
  }
  const Numbers order = stable_order({labels.each().data(), count});
  for (auto first = order.begin(), stop = first; first != order.end(); first = stop) {
    while (stop != order.end() && labels[*stop] == labels[*first]) ++stop;
    found.emplace_back(labels[*first], Numbers(first, stop));
  }
  return found;
}

AxisSelection AxisSelection::take(const Numbers& samples) const {
  AxisSelection some{axes,
                     length.take(samples),
                     start.take(samples),
                     step.take(samples),
                     points,
                     points_pitch,
                     low.take(samples),
                     high.take(samples),
                     edge,
                     scale_step.take(samples),
                     pitch.take(samples)};
  if (points_pitch == 0) return some;
  Numbers own;
  for (const int64_t sample : samples) {
    const auto first = points->begin() + sample * points_pitch;
    own.insert(own.end(), first, first + points_pitch);
  }
  some.points = std::make_shared<const Numbers>(std::move(own));
  return some;
}

void split(const AxisSelection& selection, int64_t sample, const std::vector<GridAxis>& grid,
           Lists& lists, Split& result, const Segment* within) {
  static constexpr GridAxis kNewAxis{1, 1, 0, 0};
  const GridAxis& axis = selection.axes.empty() ? kNewAxis : grid[size_t(selection.axes[0])];
  const int64_t length = selection.length[sample] < 0 ? axis.extent : selection.length[sample];
  int64_t low = std::clamp<int64_t>(selection.low[sample], 0, length);
  int64_t high = std::clamp(selection.high[sample], low, length);
  result.length = length;
  result.segments.clear();
  if (within) {
    low = within->first - (within->loop.dst < 0 ? within->loop.count - 1 : 0);
    high = low + within->loop.count;
  } else {
    if (low > 0) result.segments.push_back({Segment::kPadding, 0, 0, {low, 0, 1}});
    if (high < length) {
      result.segments.push_back({Segment::kPadding, 0, high, {length - high, 0, 1}});
    }
  }
  if (low == high) return;
  if (selection.points) {
    const Loop wanted = within ? within->loop : Loop{high - low};
    return split_points(selection, sample, low, wanted, grid, lists, result);
  }
  split_steps(selection.start[sample], selection.step[sample], low, high,
              selection.edge && axis.extent > 0, axis, result);
}

}  // namespace h5feed
