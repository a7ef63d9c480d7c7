// The layouts of many arrays, as flat columns. It borrows their memory from whoever made it.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "codecs/registry.h"
#include "convert/cast.h"
#include "store/reader.h"

namespace h5feed {

// Python fetches the elements of a `fallback` array.
enum class Storage { contiguous, memory, chunked, virtual_array, fallback, sparse };

// Where the rows of a sparse or ragged array lie in its first source, as `Recipe` in
// src/h5feed/layout/layout.py has it. Variable-length values, which have no sources, are in the
// heap.
enum class RowBounds { heap, offsets, ends, ranges };

// What many arrays have in common.
struct Encoding {
  Storage storage;
  int64_t itemsize;
  int64_t ndim;
  bool fortran;
  std::vector<int64_t> chunks;  // empty where the whole array is one chunk
  std::vector<Filter> filters;
  std::string fill;  // one element, for chunks that were never written
  int64_t skip;      // bytes in a decoded chunk before its first element
  // Whether it has one axis, with an element at every byte. Variable-length values are unaligned.
  bool bytewise = false;
  int64_t heap_base = 0;  // where the addresses of variable-length values count from
  Packing packing{};
  bool has_crc = false;  // whether it is a stored zip member; see plan/crc.h
  RowBounds row_bounds = RowBounds::heap;
  // These serve the core's own reads, of offsets and of sparse values.
  Type type{}, unpacked{};
  bool swapped = false;
};

// The columns of `Table::arrays`. The shape follows them.
enum ArrayColumn { kFile, kEncoding, kOffset, kChunkCount, kShape };
// The columns of `Table::chunks`.
enum ChunkColumn { kNumber, kAddress, kStoredSize, kWord, kChunkColumns };

// A virtual array is cut into a grid of cells, each of which is a gap or lies within one mapping.
// src/h5feed/formats/hdf5/virtual.py describes the numbers that this is a view of.
struct VirtualArray {
  // Throws if the numbers are too few. `Table::validate` checks their values.
  VirtualArray(View<int64_t> numbers, int64_t ndim);

  // One axis of a mapping's source.
  struct Axis {
    int64_t along;  // the virtual array's axis that it follows, or -1
    int64_t shift;  // added to a position on that axis; without one, it is the position itself
  };

  int64_t source(int64_t mapping) const { return first_source + mappings[mapping * width()]; }
  Axis axis(int64_t mapping, int64_t number) const {
    const int64_t at = mapping * width() + 1 + 2 * number;
    return {mappings[at], mappings[at + 1]};
  }
  int64_t width() const { return 1 + 2 * source_ndim; }

  int64_t first_source, source_ndim;
  std::vector<View<int64_t>> borders;  // for each axis
  View<int64_t> cells;                 // each one's mapping, or -1, in C order
  View<int64_t> mappings;
};

struct Table {
  int64_t id = -1;  // for errors
  std::shared_ptr<Store> files;
  std::vector<Encoding> encodings;
  // A row of `width` for each array. Its offset is into the file, `memory`, `chunks` or
  // `virtuals`.
  View<int64_t> arrays;
  int64_t width = kShape;
  // Each array's chunks, sorted by their number in the C-ordered grid.
  View<int64_t> chunks;
  View<std::byte> memory;
  View<int64_t> virtuals;
  const Table* sources = nullptr;  // of the virtual, sparse and ragged arrays
  // Whether contiguous arrays are small enough to keep whole in the chunk cache.
  bool resident = false;
  bool always_direct = false;  // whatever each read says
  mutable Warmth warmth;
  // For each array, if any has a CRC. A file does not change, so one check serves all later reads.
  mutable std::vector<std::atomic<bool>> crc_checked;

  // Whether the core reads all its arrays.
  bool is_native() const {
    const auto is_fallback = [](const Encoding& each) { return each.storage == Storage::fallback; };
    return std::none_of(encodings.begin(), encodings.end(), is_fallback);
  }
  Access access(bool direct) const { return {*files, warmth, direct || always_direct}; }
  int64_t count() const { return arrays.size / width; }
  const int64_t* array(int64_t index) const { return arrays.data + index * width; }
  const Encoding& encoding(const int64_t* array) const {
    return encodings[size_t(array[kEncoding])];
  }

  // The number in `sources` of the nth source of a sparse or ragged array.
  int64_t source(int64_t index, int64_t nth) const { return array(index)[kOffset] + nth; }
  bool awaits_crc(int64_t index) const {
    return !crc_checked.empty() && encoding(array(index)).has_crc &&
           !crc_checked[size_t(index)].load(std::memory_order_relaxed);
  }

  VirtualArray virtual_array(const int64_t* array) const {
    return {{virtuals.data + array[kOffset], array[kChunkCount]}, encoding(array).ndim};
  }

  // The row of `chunks` for one of an array's chunks, or null if it was never written.
  const int64_t* find_chunk(const int64_t* array, int64_t number) const;

  // Throws unless every size fits and every reference is in bounds. Planning relies on it.
  void validate() const;
};

// The bytes in a block of this shape.
int64_t block_size(const Encoding& encoding, const int64_t* shape);

}  // namespace h5feed
