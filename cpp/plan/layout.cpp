#include "plan/layout.h"

#include <algorithm>
#include <limits>

#include "runtime/error.h"

namespace h5feed {
namespace {

bool within(int64_t start, int64_t size, int64_t limit) {
  return start >= 0 && size >= 0 && start <= limit && size <= limit - start;
}

void validate_encoding(const Encoding& encoding, int64_t most_axes) {
  require(encoding.ndim >= 0 && encoding.ndim <= most_axes, "an encoding has too many axes");
  if (encoding.storage == Storage::fallback) return;
  require(encoding.itemsize >= 0 && within(encoding.skip, 0, kMaxSize / 2),
          "an encoding has a negative size");
  require(encoding.fill.empty() || int64_t(encoding.fill.size()) == encoding.itemsize,
          "bad fill value");
  if (encoding.chunks.empty()) return;
  require(int64_t(encoding.chunks.size()) == encoding.ndim,
          "chunks and array differ in their axes");
  for (const int64_t extent : encoding.chunks) require(extent > 0, "a chunk is empty");
  block_size(encoding, encoding.chunks.data());
}

}  // namespace

int64_t block_size(const Encoding& encoding, const int64_t* shape) {
  // Empty axes are left out of the overflow check, so that it covers the strides too.
  int64_t size = std::max<int64_t>(encoding.itemsize, 1);
  bool empty = encoding.itemsize == 0;
  for (int64_t axis = 0; axis < encoding.ndim; ++axis) {
    empty = empty || shape[axis] == 0;
    if (shape[axis] != 0) size = times(size, shape[axis]);
  }
  return empty ? 0 : size;
}

const int64_t* LayoutTable::find_chunk(const int64_t* array, int64_t number) const {
  const int64_t* const rows = chunks.data + array[kOffset] * kChunkColumns;
  const auto number_at = [&](int64_t row) { return rows[row * kChunkColumns + kNumber]; };
  int64_t low = 0, high = array[kChunkCount];
  if (number < high && number_at(number) == number) return rows + number * kChunkColumns;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (number_at(middle) == number) return rows + middle * kChunkColumns;
    number_at(middle) < number ? low = middle + 1 : high = middle;
  }
  return nullptr;
}

void LayoutTable::validate() const {
  require(width >= kShape && arrays.size % width == 0, "the array table is ragged");
  require(count() <= std::numeric_limits<int32_t>::max(), "too many arrays");
  for (const Encoding& each : encodings)
    validate_encoding(each, std::min<int64_t>(width - kShape, 64));
  const int64_t chunk_count = chunks.size / kChunkColumns;
  for (int64_t i = 0; i < chunk_count; ++i) {
    const int64_t* chunk = chunks.data + i * kChunkColumns;
    require(within(chunk[kAddress], chunk[kStoredSize], kMaxSize), "a chunk is out of bounds");
  }
  for (int64_t i = 0; i < count(); ++i) {
    const int64_t* row = array(i);
    require(within(row[kFile], 1, files->count()), "an array has no file");
    require(within(row[kEncoding], 1, int64_t(encodings.size())), "an array has no encoding");
    const Storage storage = encoding(row).storage;
    if (storage == Storage::fallback) continue;
    const int64_t size = block_size(encoding(row), row + kShape);
    require(storage == Storage::chunked
                ? within(row[kOffset], row[kChunkCount], chunk_count)
                : within(row[kOffset], size, storage == Storage::memory ? memory.size : kMaxSize),
            "an array is out of bounds");
  }
}

}  // namespace h5feed
