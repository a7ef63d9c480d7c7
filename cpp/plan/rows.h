// Reads consecutive rows of a contiguous array with one pread. Planning would take longer than
// that.
#pragma once

#include "plan/layout.h"

namespace h5feed {

// `start` counts bytes from the array's first.
void read_rows(const Table& table, int64_t array, int64_t start, Bytes out);

}  // namespace h5feed
