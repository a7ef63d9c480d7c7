// Undoes the filters of one chunk. To add a filter, write a decoder and list it in filters.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/scratch.h"

namespace h5feed {

struct Filter {
  int id;  // HDF5's registered number, or kZipDeflate
  int64_t parameter;
};

// Raw deflate, checked against a CRC-32, as in a zip member.
constexpr int kZipDeflate = -1;

struct Bytes {
  std::byte* data;
  int64_t size;
};

// Inflates `in` into `out` and returns the size, or throws. With a `crc` the stream is raw deflate
// and must match it; without, it is zlib's format. The core has no inflate of its own.
using Inflate = int64_t (*)(Bytes in, Bytes out, std::optional<uint32_t> crc);
void set_inflate(Inflate inflate);

std::vector<int> known_filters();

// Decodes `stored`, which it may overwrite, into exactly `out.size` bytes, or throws `damaged`.
// `word` has a bit set for each filter that was skipped; for kZipDeflate it is the CRC.
void decode(const std::vector<Filter>& filters, uint32_t word, Bytes stored, Bytes out);

}  // namespace h5feed
