// The codecs that the core has, by filter number, and the decoding of one chunk.
#pragma once

#include <string>
#include <vector>

#include "runtime/bytes.h"

namespace h5feed {

struct Filter {
  int id;  // HDF5's registered number, or kZipDeflate
  std::vector<int64_t> parameters;
};

// Raw deflate, checked against a CRC-32, as in a zip member.
constexpr int kZipDeflate = -1;

// Takes a codec's functions from the shared library at `path`, and tries them on a known sample.
// Returns what went wrong, or an empty string. It must succeed before the codec decodes anything.
std::string load_codec(int id, const std::string& path);

// Decodes `stored`, which it may overwrite, into exactly `out.size` bytes, or throws `damaged`.
// `word` has a bit set for each filter that was skipped; for kZipDeflate it is the CRC.
void decode(const std::vector<Filter>& filters, uint32_t word, Bytes stored, Bytes out);

}  // namespace h5feed
