// The layouts of many arrays, as flat columns. It borrows their memory from whoever made it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codecs/registry.h"
#include "io/files.h"
#include "io/warmth.h"

namespace h5feed {

enum class Storage { contiguous, memory, chunked, fallback };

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
};

// The columns of `LayoutTable::arrays`. The shape follows them.
enum ArrayColumn { kFile, kEncoding, kOffset, kChunkCount, kShape };
// The columns of `LayoutTable::chunks`.
enum ChunkColumn { kNumber, kAddress, kStoredSize, kWord, kChunkColumns };

struct LayoutTable {
  std::shared_ptr<Files> files;
  std::vector<Encoding> encodings;
  // A row of `width` for each array. Its offset is into the file, `memory` or `chunks`.
  View<int64_t> arrays;
  int64_t width = kShape;
  // Each array's chunks, sorted by their number in the C-ordered grid.
  View<int64_t> chunks;
  View<std::byte> memory;
  // Whether contiguous arrays are small enough to keep whole in the chunk cache.
  bool resident = false;
  mutable Warmth warmth;

  int64_t count() const { return arrays.size / width; }
  const int64_t* array(int64_t index) const { return arrays.data + index * width; }
  const Encoding& encoding(const int64_t* array) const {
    return encodings[size_t(array[kEncoding])];
  }

  // The row of `chunks` for one of an array's chunks, or null if it was never written.
  const int64_t* find_chunk(const int64_t* array, int64_t number) const;

  // Throws unless every size fits and every reference is in bounds. Planning relies on it.
  void validate() const;
};

// The bytes in a block of this shape.
int64_t block_size(const Encoding& encoding, const int64_t* shape);

}  // namespace h5feed
