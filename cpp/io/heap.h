// Finds objects in HDF5's global heap, which holds variable-length values.
//
// An element names a collection and an object's number in it. Finding the object means walking the
// collection, so each collection's directory is kept in the chunk cache.
#pragma once

#include "io/files.h"
#include "io/warmth.h"

namespace h5feed {

struct HeapObject {
  int64_t file, array;
  int64_t address;  // of its collection, and of its own first byte once it is located
  int64_t number;
  int64_t size;  // in bytes, as its element declares it

  int64_t cost() const { return 4 << 10; }
};

// Throws `damaged` unless each object exists, has its declared size, and lies within its file.
void locate_objects(Files& files, HeapObject* begin, HeapObject* end, Warmth& warmth, int64_t read);

}  // namespace h5feed
