#include "program/across.h"

#include "program/index.h"

namespace h5feed {

std::vector<Read> split_at_entries(Read read, size_t rows, View<int64_t> starts, int64_t size) {
  if (size == 0) return {};
  const AxisSelection& axis = read.selection.at(rows);
  const int64_t length = axis.length[0], total = starts[starts.size - 1];
  const auto row_at = [&](int64_t sample, int64_t i) {
    const int64_t offset = axis.points ? (*axis.points)[size_t(sample * axis.points_pitch + i)]
                                       : i * axis.step[sample];
    return starts[read.arrays[sample]] + axis.start[sample] + offset;
  };
  const auto owner_of = [&](int64_t row) {
    return last_reached(starts.data, starts.size - 1,
                        std::max<int64_t>(std::min(row, total - 1), 0));
  };

  Numbers whole, samples, firsts, lengths, owners, own_starts;
  for (int64_t sample = 0; sample < read.count; ++sample) {
    const int64_t* const bounds = starts.data + read.arrays[sample];
    bool stays = true;
    for (int64_t i = 0; i < length; i += axis.points ? 1 : std::max<int64_t>(length - 1, 1)) {
      stays &= row_at(sample, i) >= bounds[0] && row_at(sample, i) < bounds[1];
    }
    if (stays) whole.push_back(sample);
    for (int64_t i = 0; i < length && !stays; ++i) {
      const int64_t row = row_at(sample, i), owner = owner_of(row);
      if (i > 0 && !axis.points && owner == owners.back()) {
        ++lengths.back();
        continue;
      }
      // Each step of an uneven window is a piece of its own.
      samples.push_back(sample), firsts.push_back(i), lengths.push_back(1);
      owners.push_back(owner), own_starts.push_back(row - starts[owner]);
    }
  }
  if (samples.empty()) return {std::move(read)};

  Read pieces = read.take(samples);
  const PerSample first(std::move(firsts));
  AxisSelection& cut = pieces.selection[rows];
  const auto minus = [](int64_t bound, int64_t by) { return bound - by; };
  pieces.arrays = PerSample(std::move(owners));
  pieces.places =
      PerSample::combine([&](int64_t place, int64_t i,
                             int64_t pitch) { return place + i * (pitch ? pitch : size / length); },
                         pieces.places, first, cut.pitch);
  pieces.scale_start =
      PerSample::combine([](int64_t start, int64_t i, int64_t step) { return start + i * step; },
                         pieces.scale_start, first, cut.scale_step);
  cut.length = PerSample(std::move(lengths)), cut.start = PerSample(std::move(own_starts));
  cut.points = nullptr, cut.points_pitch = 0;
  cut.low = PerSample::combine(minus, cut.low, first);
  cut.high = PerSample::combine(minus, cut.high, first);
  return {read.take(whole), std::move(pieces)};
}

}  // namespace h5feed
