#include "program/episodes.h"

#include "runtime/error.h"

namespace h5feed {

std::vector<Read> keep_within(Read read, size_t rows, const PerSample& lows,
                              const PerSample& highs) {
  AxisSelection& axis = read.selection.at(rows);
  const int64_t length = axis.length[0];
  const auto row_at = [&](int64_t sample, int64_t i) {
    const int64_t offset = axis.points ? (*axis.points)[size_t(sample * axis.points_pitch + i)]
                                       : i * axis.step[sample];
    return axis.start[sample] + offset;
  };
  const auto is_inside = [&](int64_t sample, int64_t i) {
    return row_at(sample, i) >= lows[sample] && row_at(sample, i) < highs[sample];
  };
  if (!axis.points && !axis.edge) {  // the steps that are inside follow one another
    axis.low = PerSample::of(read.count, [&](int64_t sample) {
      int64_t low = axis.low[sample];
      while (low < length && !is_inside(sample, low)) ++low;
      return low;
    });
    axis.high = PerSample::of(read.count, [&](int64_t sample) {
      int64_t high = std::min(axis.high[sample], length);
      while (high > 0 && !is_inside(sample, high - 1)) --high;
      return high;
    });
    return {std::move(read)};
  }

  // Each sample that leaves its episode gets a list of rows.
  constexpr int64_t kNowhere = -kMaxSize / 2;
  Numbers staying, leaving, points;
  for (int64_t sample = 0; sample < read.count; ++sample) {
    bool stays = true;
    for (int64_t i = 0; i < length; i += axis.points ? 1 : std::max<int64_t>(length - 1, 1)) {
      stays &= is_inside(sample, i);
    }
    (stays ? staying : leaving).push_back(sample);
    for (int64_t i = 0; i < length && !stays; ++i) {
      const int64_t nearest = std::clamp(row_at(sample, i), lows[sample], highs[sample] - 1);
      points.push_back(axis.edge || is_inside(sample, i) ? nearest : kNowhere);
    }
  }
  if (leaving.empty()) return {std::move(read)};
  std::vector<Read> reads{read.take(leaving)};
  AxisSelection& listed = reads[0].selection[rows];
  listed.start = 0, listed.step = 1, listed.points_pitch = length;
  listed.points = std::make_shared<const Numbers>(std::move(points));
  if (!staying.empty()) reads.push_back(read.take(staying));
  return reads;
}

}  // namespace h5feed
