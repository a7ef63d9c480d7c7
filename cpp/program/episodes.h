// Pads windows and shifts at the ends of episodes, which lie in the middle of an array.
#pragma once

#include "plan/read.h"

namespace h5feed {

// Reads that take only the rows from `lows` up to `highs`. `rows` is the place in the selection of
// the axis of rows. The read must have its `places`.
std::vector<Read> keep_within(Read read, size_t rows, const PerSample& lows,
                              const PerSample& highs);

}  // namespace h5feed
