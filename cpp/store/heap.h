// Finds objects in HDF5's global heap, which holds variable-length values.
//
// An element names a collection and an object's number in it. Finding the object means walking the
// collection, so each collection's directory is kept in the chunk cache.
#pragma once

#include "store/reader.h"

namespace h5feed {

// A variable-length value. The elements of an array have these three fields, packed.
struct HeapObject {
  int64_t length;
  int64_t address;  // of its collection, and of its own first byte once it is located
  int64_t number;

  static constexpr int64_t kStoredSize = 16;
  static HeapObject parse(const std::byte* element);
};

// Gives each object its own address. Its site names its file. Throws `damaged` unless it exists,
// has `unit` bytes for each step of its length, and lies within its file.
void locate_all(const Access& access, std::vector<std::pair<HeapObject*, Site>> objects,
                int64_t unit);

}  // namespace h5feed
