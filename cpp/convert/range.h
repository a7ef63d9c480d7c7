// A range is a stretch of consecutive source bytes, and where they go.
#pragma once

#include <cstring>
#include <vector>

#include "convert/box.h"

namespace h5feed {

struct Range {
  int64_t offset;
  int64_t size;
  int64_t dst;
  // Null where the bytes go to `dst` as they are. Otherwise `Box::copy_steps` picks from them.
  const Box* box;
  int64_t first;
  int32_t count;
  int32_t level;
  int32_t file;
  int32_t array;

  void deliver(const std::byte* bytes, std::byte* out) const {
    if (box) {
      box->copy_steps(size_t(level), first, count, bytes, out + dst);
    } else {
      std::memcpy(out + dst, bytes, size_t(size));
    }
  }
};

// No range is longer: it bounds scratch memory, and lets threads share one large read.
constexpr int64_t kMaxRange = int64_t{1} << 20;

// Appends the ranges that cover a box whose block starts at `offset`. Where the wanted bytes lie
// close together, one range spans them and the gaps between. The box must outlive the ranges.
void cut_into_ranges(const Box& box, int64_t offset, int32_t file, int32_t array,
                     std::vector<Range>& ranges);

}  // namespace h5feed
