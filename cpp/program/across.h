// Continues windows and shifts from one entry into the next.
//
// A sample that crosses a border is read in pieces, one from each entry, each into its own part of
// the sample's place in the buffer.
#pragma once

#include "plan/read.h"

namespace h5feed {

// Reads that stay within their arrays, except at the two ends of the dataset. `rows` is the place
// in the selection of the axis of rows, and `starts` says where each entry's rows start among those
// of all, and then where they end. A sample has `size` elements. Unless the axes have pitches,
// those before the rows must have one element.
std::vector<Read> split_at_entries(Read read, size_t rows, View<int64_t> starts, int64_t size);

}  // namespace h5feed
