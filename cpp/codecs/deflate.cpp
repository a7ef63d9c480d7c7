// gzip chunks and deflated zip members, through libdeflate.
#include "codecs/decoders.h"

namespace h5feed {
namespace {

using Decompress = int(void* state, const void* in, size_t, void* out, size_t, size_t* written);

void* (*new_state)();
void (*free_state)(void*);
Decompress *decompress_zlib, *decompress_raw;
uint32_t (*crc32)(uint32_t start, const void* data, size_t size);

Bytes inflate(Decompress* decompress, Bytes in, Bytes out) {
  thread_local std::unique_ptr<void, void (*)(void*)> state(nullptr, free_state);
  if (!state) state.reset(new_state());
  if (!state) throw std::bad_alloc();
  size_t size = 0;
  if (decompress(state.get(), in.data, size_t(in.size), out.data, size_t(out.size), &size) != 0) {
    damaged("it is not valid deflate data, or decodes to more than its declared size");
  }
  return {out.data, int64_t(size)};
}

}  // namespace

uint32_t crc32_of(Bytes bytes, uint32_t start) {
  require(crc32 != nullptr, "libdeflate is not loaded");
  return crc32(start, bytes.data, size_t(bytes.size));
}

Bytes gzip(Bytes in, Bytes out, Parameters) { return inflate(decompress_zlib, in, out); }

Bytes zip_deflate(Bytes in, Bytes out, Parameters parameters) {
  const Bytes result = inflate(decompress_raw, in, out);
  if (crc32_of(result, 0) != parameters[0]) damaged("its CRC-32 does not match");
  return result;
}

void load_deflate(const Library& library) {
  library.find("libdeflate_alloc_decompressor", new_state);
  library.find("libdeflate_free_decompressor", free_state);
  library.find("libdeflate_zlib_decompress", decompress_zlib);
  library.find("libdeflate_deflate_decompress", decompress_raw);
  library.find("libdeflate_crc32", crc32);
  try_sample(gzip, {120, 156, 203, 48, 77, 75, 77, 77, 1, 0, 7, 116, 2, 50}, 1);
  try_sample(zip_deflate, {203, 48, 77, 75, 77, 77, 1, 0}, 1, {0x3ea080d5});
}

}  // namespace h5feed
