// Reads chunks that have to be decoded whole, through the cache.
#pragma once

#include "codecs/registry.h"
#include "convert/box.h"
#include "store/chunk_cache.h"
#include "store/reader.h"

namespace h5feed {

struct ChunkRead {
  ChunkKey key;
  Store* files;
  Warmth* warmth;
  bool direct;
  const std::vector<Filter>* filters;
  int64_t stored_size;
  uint32_t word;
  int32_t file, array;
  int64_t number, table;
  int64_t decoding_cost;
  std::vector<Range> uses;  // with offsets into the decoded chunk

  int64_t cost() const { return 512 + decoding_cost; }
  Access access() const { return {*files, *warmth, direct}; }
  Site site() const { return {file, array, table, number}; }
};

// Delivers the chunks' boxes, and checks that each file is unchanged.
void read_chunks(const ChunkRead* begin, const ChunkRead* end);

}  // namespace h5feed
