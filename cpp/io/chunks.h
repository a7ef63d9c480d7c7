// Reads chunks that have to be decoded whole, through the cache.
#pragma once

#include "convert/box.h"
#include "io/chunk_cache.h"
#include "plan/table.h"

namespace h5feed {

struct ChunkRead {
  ChunkKey key;
  const Table* table;
  const Form* form;
  int64_t stored_size;
  uint32_t word;
  int32_t file;
  // For error messages.
  int32_t array;
  int64_t number;
  int64_t request;
  // Each box, with the output that it fills.
  std::vector<std::pair<const Box*, std::byte*>> uses;
};

// Delivers the chunks' boxes, and checks that each file is unchanged.
void read_chunks(const ChunkRead* begin, const ChunkRead* end);

}  // namespace h5feed
