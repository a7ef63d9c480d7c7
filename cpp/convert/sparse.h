// Makes rows of a CSR matrix dense. A row is treated as a chunk, so any box can be copied from it.
#pragma once

#include "convert/box.h"

namespace h5feed {

// Some rows of a matrix, whose stored values are in memory already.
struct SparseRows {
  View<int64_t> offsets{};  // where each row starts in the two arrays below, and then their length
  const std::byte *columns = nullptr, *values = nullptr;
  int64_t column_size = 0;  // 4 or 8 bytes
  Type type{};
  int64_t width = 0;

  // Throws unless the offsets rise within `count` values, and values of this type can be added.
  void validate(int64_t count) const;

  // Each range's `array` is its row, or -1 if it needs none. Throws `damaged` if a column is
  // out of range, with the row as the site's array.
  void deliver(const Range* begin, const Range* end, int64_t read) const;
};

}  // namespace h5feed
