// Moves ranges from files to the output.
#pragma once

#include "convert/box.h"
#include "store/reader.h"

namespace h5feed {

// It may reorder the ranges. Those of one file should be next to each other.
void read_ranges(const Access& access, Range* begin, Range* end, int64_t table);

}  // namespace h5feed
