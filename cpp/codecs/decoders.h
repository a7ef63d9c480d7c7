// A decoder returns its result, which is the start of `out` or a part of `in`. Whatever the input,
// it never writes past `out`.
#pragma once

#include <initializer_list>
#include <vector>

#include "runtime/bytes.h"
#include "runtime/error.h"
#include "runtime/library.h"

namespace h5feed {

[[noreturn]] inline void damaged(const std::string& why) { throw ReadError(Fault::damaged, why); }

// A filter's parameters, as the file gives them.
struct Parameters {
  View<int64_t> given;

  // Those that the file leaves out are zero.
  int64_t operator[](int64_t i) const { return i < given.size ? given[i] : 0; }
};

using Decoder = Bytes(Bytes in, Bytes out, Parameters parameters);

// Throws unless `sample` decodes to "h5feed", `repeats` times over.
void try_sample(Decoder* decoder, std::vector<uint8_t> sample, size_t repeats,
                std::initializer_list<int64_t> parameters = {});

void load_deflate(const Library& library);
Decoder gzip;
Decoder zip_deflate;  // its parameter is the CRC-32
// Continues a CRC-32 over more bytes.
uint32_t crc32_of(Bytes bytes, uint32_t start);

void load_zstd(const Library& library);
void load_lz4(const Library& library);
void load_blosc(const Library& library);
void load_bitshuffle(const Library& library);
Decoder zstd, lz4, blosc, bitshuffle;

Decoder shuffle, fletcher32, lzf;

}  // namespace h5feed
