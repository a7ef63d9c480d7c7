// Says which entry and position a sample's number means, and which number an index of a part means.
#pragma once

#include <string>

#include "plan/selection.h"

namespace h5feed {

// The last of the rising `firsts` that is not above `number`. A batch's numbers are shuffled, so it
// has no branch to mispredict.
inline int64_t last_reached(const int64_t* firsts, int64_t count, int64_t number) {
  int64_t found = 0;
  for (; count > 1; count -= count / 2) found += count / 2 * (firsts[found + count / 2] <= number);
  return found;
}

struct Samples {
  int64_t count = 0;
  PerSample entries;
  std::vector<PerSample> positions;  // for each sample axis
  PerSample lows{}, highs{};         // the rows of each one's episode, if there are episodes

  Samples take(const Numbers& samples) const;
};

// `Grid` in src/h5feed/samples/index.py describes these. It borrows their memory.
struct Grid {
  int64_t length = 0, entries = 0;
  Numbers strides;
  View<int64_t> offsets, counts, firsts, lasts, listed, episodes;

  // The grids that it is made of: one for each entry, or for each piece of an episode.
  int64_t pieces() const { return episodes.size ? episodes.size / 3 : entries; }

  // Throws unless the arrays have the sizes that the numbers above call for.
  void validate() const;
  Samples samples(Numbers numbers) const;
};

// Any nesting of subsets and concatenations, down to datasets whose samples lie end to end.
struct IndexMap {
  std::string place;  // for errors
  int64_t length = 0;
  // Index `i` stands for `chosen[i]` or, without those, for `start + i * step`.
  View<int64_t> chosen;
  int64_t start = 0, step = 1;
  // That is then an index into these, end to end. Without any, it is the sample's number.
  std::vector<std::shared_ptr<const IndexMap>> inners;
  Numbers first_indices, first_numbers;  // for each of them

  // A negative index counts from the end. Throws `out_of_range`.
  int64_t operator()(int64_t index) const;
  void replace_with_numbers(Numbers& indices) const;
};

}  // namespace h5feed
