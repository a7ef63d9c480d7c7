// Finds objects in HDF5's global heap, which holds variable-length values.
//
// An element names a collection and an object's number in it. Finding the object means walking the
// collection, so each collection's directory is kept in the chunk cache.
#pragma once

#include "store/files.h"
#include "store/warmth.h"

namespace h5feed {

// A variable-length value. The elements of an array have these three fields, packed.
struct HeapObject {
  int64_t length;
  int64_t address;  // of its collection, and of its own first byte once it is located
  int64_t number;

  static constexpr int64_t kStoredSize = 16;
  static HeapObject parse(const std::byte* element);
};

// Throws `damaged` unless the object exists, has `size` bytes, and lies within its file.
void locate(Files& files, int64_t file, HeapObject& object, int64_t size, Warmth& warmth);

// Starts the disk on the object's collection, unless that has been walked already.
void prefetch(Files& files, int64_t file, const HeapObject& object);

// Whether the object's collection has been walked, so that locating it needs no read.
bool is_known(const Files& files, int64_t file, const HeapObject& object);

}  // namespace h5feed
