// Moves ranges from files to the output.
#pragma once

#include "convert/range.h"
#include "io/files.h"
#include "io/warmth.h"
#include "plan/table.h"

namespace h5feed {

// Reads the ranges, which it may reorder, and then checks that each file is unchanged. Ranges of
// one file should be next to each other.
void read_ranges(Files& files, Range* begin, Range* end, Bytes out, Warmth& warmth);

// The same for a single range.
void read_one(Files& files, int32_t file, int32_t array, int64_t offset, int64_t size,
              std::byte* out);

// Throws unless a file is unchanged. For bytes that were served from memory.
inline void check_file(Files& files, int32_t file, int32_t array) {
  read_one(files, file, array, 0, 0, nullptr);
}

}  // namespace h5feed
