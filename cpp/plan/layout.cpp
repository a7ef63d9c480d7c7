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
  require(encoding.itemsize >= 0 && within(encoding.skip, encoding.heap_base, kMaxSize / 2),
          "an encoding has a negative size");
  require(encoding.fill.empty() || int64_t(encoding.fill.size()) == encoding.itemsize,
          "bad fill value");
  require(!encoding.bytewise || (encoding.ndim == 1 && encoding.storage < Storage::chunked),
          "only a plain array of one axis can be bytewise");
  if (encoding.chunks.empty()) return;
  require(int64_t(encoding.chunks.size()) == encoding.ndim,
          "chunks and array differ in their axes");
  for (const int64_t extent : encoding.chunks) require(extent > 0, "a chunk is empty");
  block_size(encoding, encoding.chunks.data());
}

void validate_virtual(const Table& table, const int64_t* array) {
  require(table.sources && within(array[kOffset], array[kChunkCount], table.virtuals.size),
          "a virtual array is out of bounds");
  const VirtualArray whole = table.virtual_array(array);
  const int64_t ndim = table.encoding(array).ndim, count = whole.mappings.size / whole.width();
  for (int64_t axis = 0; axis < ndim; ++axis) {
    const auto [borders, size] = whole.borders[size_t(axis)];
    require(borders[0] == 0 && borders[size - 1] == array[kShape + axis] &&
                std::is_sorted(borders, borders + size, std::less_equal<>()),
            "the cells of a virtual array are out of order");
  }
  for (int64_t cell = 0; cell < whole.cells.size; ++cell) {
    require(whole.cells[cell] >= -1 && whole.cells[cell] < count, "a cell has no mapping");
  }
  for (int64_t mapping = 0; mapping < count; ++mapping) {
    require(within(whole.first_source, whole.mappings[mapping * whole.width()],
                   table.sources->count() - 1),
            "a mapping has no source");
    const Encoding& source = table.sources->encoding(table.sources->array(whole.source(mapping)));
    require(source.storage < Storage::virtual_array && source.ndim <= whole.source_ndim,
            "a source has no plain layout");
    uint64_t used = 0;
    for (int64_t number = 0; number < source.ndim; ++number) {
      const auto [along, shift] = whole.axis(mapping, number);
      require(along >= -1 && along < ndim && (along < 0 || !(used >> along & 1)) &&
                  shift > -kMaxSize && shift < kMaxSize,
              "a mapping has a bad axis");
      if (along >= 0) used |= uint64_t{1} << along;
    }
  }
}

void validate_sources(const Table& table, const int64_t* array) {
  const Encoding& encoding = table.encoding(array);
  const bool is_sparse = encoding.storage == Storage::sparse;
  const int64_t count = is_sparse || encoding.row_bounds == RowBounds::ranges ? 3 : 2;
  require(table.sources && table.sources->width > kShape &&
              within(array[kOffset], count, table.sources->count()),
          "an array lacks its sources");
  if (!is_sparse) return;
  require(encoding.ndim == 2 && array[kShape] >= 0, "a sparse array is no matrix");
  times(array[kShape + 1], encoding.itemsize);
}

}  // namespace

VirtualArray::VirtualArray(View<int64_t> numbers, int64_t ndim) {
  const auto take = [&](int64_t count) {
    require(within(0, count, numbers.size), "a virtual array has too few numbers");
    numbers = {numbers.data + count, numbers.size - count};
    return View<int64_t>{numbers.data - count, count};
  };
  first_source = take(1)[0], source_ndim = take(1)[0];
  require(within(0, source_ndim, 64), "a source has too many axes");
  int64_t count = 1;
  for (int64_t axis = 0; axis < ndim; ++axis) {
    borders.push_back(take(take(1)[0]));
    require(borders.back().size > 1, "a virtual array has no cells");
    count = times(count, borders.back().size - 1);
  }
  cells = take(count);
  mappings = numbers;
}

int64_t block_size(const Encoding& encoding, const int64_t* shape) {
  if (encoding.bytewise) return shape[0] ? times(shape[0], 1) + encoding.itemsize - 1 : 0;
  // Empty axes are left out of the overflow check, so that it covers the strides too.
  int64_t size = std::max<int64_t>(encoding.itemsize, 1);
  bool empty = encoding.itemsize == 0;
  for (int64_t axis = 0; axis < encoding.ndim; ++axis) {
    empty = empty || shape[axis] == 0;
    if (shape[axis] != 0) size = times(size, shape[axis]);
  }
  return empty ? 0 : size;
}

const int64_t* Table::find_chunk(const int64_t* array, int64_t number) const {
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

void Table::validate() const {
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
    if (encoding(row).row_bounds != RowBounds::heap) validate_sources(*this, row);
    if (storage == Storage::fallback || storage == Storage::sparse) continue;
    const int64_t size = block_size(encoding(row), row + kShape);
    if (storage == Storage::virtual_array) {
      validate_virtual(*this, row);
      continue;
    }
    require(storage == Storage::chunked
                ? within(row[kOffset], row[kChunkCount], chunk_count)
                : within(row[kOffset], size, storage == Storage::memory ? memory.size : kMaxSize),
            "an array is out of bounds");
  }
}

}  // namespace h5feed
