#include "program/index.h"

#include "runtime/error.h"

namespace h5feed {
Samples Samples::take(const Numbers& samples) const {
  Samples some{
      int64_t(samples.size()), entries.take(samples), {}, lows.take(samples), highs.take(samples)};
  for (const PerSample& axis : positions) some.positions.push_back(axis.take(samples));
  return some;
}

void Grid::validate() const {
  const auto rank = int64_t(strides.size());
  if (rank == 0) return require(length == entries, "each entry is one item");
  require(offsets.size == pieces() + 1 && offsets[0] == 0 && offsets[pieces()] == length,
          "the offsets do not cover the samples");
  if (listed.size) return require(listed.size == times(rank, length), "positions are missing");
  for (const View<int64_t>& each : {counts, firsts, lasts}) {
    require(each.size == times(pieces(), rank) || each.size == 0, "an entry has no row");
  }
  require(counts.size || length == 0, "the counts are missing");
}

Samples Grid::samples(Numbers numbers) const {
  const auto count = int64_t(numbers.size()), rank = int64_t(strides.size());
  for (const int64_t number : numbers) {
    if (number < 0 || number >= length) throw std::out_of_range("there is no such sample");
  }
  if (rank == 0) return {count, PerSample(std::move(numbers)), {}};

  Samples result{count, 0, std::vector<PerSample>(size_t(rank))};
  const auto number = [&](int64_t sample) -> int64_t& { return numbers[size_t(sample)]; };
  if (pieces() > 1) {
    result.entries = PerSample::of(
        count, [&](int64_t i) { return last_reached(offsets.data, pieces(), number(i)); });
  }
  for (int64_t i = 0; i < count && pieces() > 1 && !listed.size; ++i)
    number(i) -= offsets[result.entries[i]];
  for (int64_t axis = rank; axis-- > 0;) {
    result.positions[size_t(axis)] = PerSample::of(count, [&](int64_t i) {
      if (listed.size) return listed[axis * length + number(i)];
      const int64_t at = result.entries[i] * rank + axis;
      int64_t cell = number(i);
      if (axis > 0) {
        require(counts[at] > 0, "an entry with samples has none on one axis");
        cell = number(i) % counts[at], number(i) /= counts[at];
      }
      const int64_t position = cell * strides[size_t(axis)] + (firsts.size ? firsts[at] : 0);
      return lasts.size ? std::min(position, lasts[at]) : position;
    });
  }
  if (!episodes.size) return result;
  const auto column = [&](int64_t nth) {
    return PerSample::combine([&](int64_t piece) { return episodes[3 * piece + nth]; },
                              result.entries);
  };
  result.lows = column(1), result.highs = column(2), result.entries = column(0);
  for (int64_t i = 0; i < count; ++i)
    require(uint64_t(result.entries[i]) < uint64_t(entries), "no such entry");
  return result;
}

int64_t IndexMap::operator()(int64_t index) const {
  if (index < -length || index >= length) {
    throw std::out_of_range(place + ": index " + std::to_string(index) + " is out of range for " +
                            std::to_string(length) + " samples.");
  }
  index += index < 0 ? length : 0;
  index = chosen.size ? chosen[index] : start + index * step;
  if (inners.size() < 2) return inners.empty() ? index : (*inners[0])(index);
  const auto nth = size_t(last_reached(first_indices.data(), int64_t(inners.size()), index));
  return first_numbers[nth] + (*inners[nth])(index - first_indices[nth]);
}

void IndexMap::replace_with_numbers(Numbers& indices) const {
  // Shuffled indices miss the CPU's cache, so all their entries are asked for at once.
  for (const int64_t index : indices) {
    if (index >= 0 && index < chosen.size) __builtin_prefetch(&chosen[index]);
  }
  for (int64_t& index : indices) index = (*this)(index);
}

}  // namespace h5feed
