#include "plan/table.h"

#include <algorithm>
#include <limits>

#include "runtime/error.h"

namespace h5feed {
namespace {

bool within(int64_t start, int64_t size, int64_t limit) {
  return start >= 0 && size >= 0 && start <= limit && size <= limit - start;
}

void validate_form(const Form& form, int64_t most_axes) {
  require(form.ndim >= 0 && form.ndim <= most_axes, "a form has more axes than the table");
  if (form.storage == Storage::fallback) return;
  require(form.itemsize >= 0 && within(form.skip, 0, kMaxSize / 2), "a form has a negative size");
  require(form.fill.empty() || int64_t(form.fill.size()) == form.itemsize, "bad fill value");
  if (form.chunks.empty()) return;
  require(int64_t(form.chunks.size()) == form.ndim, "chunks and array differ in their axes");
  for (const int64_t extent : form.chunks) require(extent > 0, "a chunk is empty");
  block_size(form, form.chunks.data());
}

}  // namespace

int64_t block_size(const Form& form, const int64_t* shape) {
  // Empty axes are left out of the overflow check, so that it covers the strides too.
  int64_t size = std::max<int64_t>(form.itemsize, 1);
  bool empty = form.itemsize == 0;
  for (int64_t axis = 0; axis < form.ndim; ++axis) {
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
  for (const Form& each : forms) validate_form(each, width - kShape);
  const int64_t chunk_count = chunks.size / kChunkColumns;
  for (int64_t i = 0; i < chunk_count; ++i) {
    const int64_t* chunk = chunks.data + i * kChunkColumns;
    require(within(chunk[kAddress], chunk[kStoredSize], kMaxSize), "a chunk is out of bounds");
  }
  for (int64_t i = 0; i < count(); ++i) {
    const int64_t* row = array(i);
    require(within(row[kFile], 1, files->count()), "an array has no file");
    require(within(row[kForm], 1, int64_t(forms.size())), "an array has no form");
    const Storage storage = form(row).storage;
    if (storage == Storage::fallback) continue;
    const int64_t size = block_size(form(row), row + kShape);
    require(storage == Storage::chunked
                ? within(row[kOffset], row[kChunkCount], chunk_count)
                : within(row[kOffset], size, storage == Storage::memory ? memory.size : kMaxSize),
            "an array is out of bounds");
  }
}

}  // namespace h5feed
