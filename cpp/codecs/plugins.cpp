// zstd, LZ4, Blosc and bitshuffle, through the codecs' own functions in hdf5plugin's libraries.
//
// The plugins' HDF5 filter functions are not used, because they trust the sizes in a chunk. Here
// every size is checked against both buffers.
#include <algorithm>
#include <climits>
#include <cstring>

#include "codecs/decoders.h"

namespace h5feed {
namespace {

void* (*new_zstd_context)();
size_t (*free_zstd_context)(void*);
size_t (*zstd_decompress)(void* context, void* out, size_t, const void* in, size_t);
int (*lz4_decompress)(const void* in, void* out, int in_size, int out_size);
int (*blosc_validate)(const void* in, size_t, size_t* decoded_size);
int (*blosc_decompress)(const void* in, void* out, size_t, int threads);
// It undoes the bit transposition of one block, whose element count is a multiple of eight.
int64_t (*untranspose_bits)(const void* in, void* out, size_t count, size_t width);

constexpr char kTooLong[] = "it decodes to more than the chunk's declared size";

// Reads a chunk from front to back.
class Cursor {
 public:
  explicit Cursor(Bytes bytes) : rest_(bytes) {}

  Bytes take(uint64_t size) {
    if (size > uint64_t(rest_.size)) damaged("it is cut short");
    const Bytes part{rest_.data, int64_t(size)};
    rest_ = {rest_.data + size, rest_.size - part.size};
    return part;
  }

  uint64_t big_endian(uint64_t width) {
    const Bytes bytes = take(width);
    uint64_t value = 0;
    for (uint64_t i = 0; i < width; ++i) value = value << 8 | uint8_t(bytes.data[i]);
    return value;
  }

  // A block of LZ4 or bitshuffle, which starts with its size.
  Bytes block() { return take(big_endian(4)); }

 private:
  Bytes rest_;
};

Bytes first(Bytes out, uint64_t size) {
  if (size > uint64_t(out.size)) damaged(kTooLong);
  return {out.data, int64_t(size)};
}

void lz4_block(Bytes in, Bytes out) {
  if (in.size > INT_MAX || out.size > INT_MAX ||
      lz4_decompress(in.data, out.data, int(in.size), int(out.size)) != out.size) {
    damaged("one of its blocks is not valid LZ4 data of the declared size");
  }
}

void zstd_block(Bytes in, Bytes out) {
  if (zstd(in, out, {}).size != out.size) damaged("one of its blocks is shorter than declared");
}

void find_zstd(const Library& library) {
  library.find("ZSTD_createDCtx", new_zstd_context);
  library.find("ZSTD_freeDCtx", free_zstd_context);
  library.find("ZSTD_decompressDCtx", zstd_decompress);
}

}  // namespace

Bytes zstd(Bytes in, Bytes out, Parameters) {
  thread_local std::unique_ptr<void, size_t (*)(void*)> context(nullptr, free_zstd_context);
  if (!context) context.reset(new_zstd_context());
  if (!context) throw std::bad_alloc();
  const size_t size =
      zstd_decompress(context.get(), out.data, size_t(out.size), in.data, size_t(in.size));
  if (size > size_t(out.size)) {  // which every error code is
    damaged("it is not valid zstd data, or decodes to more than its declared size");
  }
  return {out.data, int64_t(size)};
}

// The decoded size and the size of a block come first. A block that did not shrink is stored raw.
Bytes lz4(Bytes in, Bytes out, Parameters) {
  Cursor cursor(in);
  out = first(out, cursor.big_endian(8));
  const auto block_size = int64_t(cursor.big_endian(4));
  if (block_size == 0) damaged("its LZ4 blocks are empty");
  for (int64_t at = 0; at < out.size; at += block_size) {
    const Bytes from = cursor.block(), to{out.data + at, std::min(block_size, out.size - at)};
    if (from.size == to.size) {
      std::memcpy(to.data, from.data, size_t(to.size));
    } else {
      lz4_block(from, to);
    }
  }
  return out;
}

Bytes blosc(Bytes in, Bytes out, Parameters) {
  size_t size = 0;
  if (blosc_validate(in.data, size_t(in.size), &size) != 0)
    damaged("its Blosc header is not valid");
  out = first(out, size);
  if (blosc_decompress(in.data, out.data, size, 1) != out.size)
    damaged("it is not valid Blosc data");
  return out;
}

// The parameters are two version numbers, the element size, the elements in a block, and the
// compression. The last elements, fewer than eight, are stored as they are.
Bytes bitshuffle(Bytes in, Bytes out, Parameters parameters) {
  const int64_t width = parameters[2], method = parameters[4];
  const auto decompress = method == 2 ? lz4_block : method == 3 ? zstd_block : nullptr;
  if (width <= 0) damaged("its bitshuffle filter gives no element size");
  Cursor cursor(in);
  out = first(out, decompress ? cursor.big_endian(8) : uint64_t(in.size));
  int64_t block = decompress ? int64_t(cursor.big_endian(4)) / width : parameters[3];
  if (block == 0) block = std::max<int64_t>(8192 / width / 8 * 8, 128);  // the format's default
  if (block < 0 || block % 8 || out.size % width) damaged("its bitshuffle sizes are not valid");

  Scratch transposed;
  int64_t at = 0;
  while (const int64_t count = std::min(block, (out.size - at) / width / 8 * 8)) {
    const int64_t size = count * width;
    const Bytes bits =
        decompress ? Bytes{transposed.reserve(size), size} : cursor.take(uint64_t(size));
    if (decompress) decompress(cursor.block(), bits);
    if (untranspose_bits(bits.data, out.data + at, size_t(count), size_t(width)) < 0) {
      throw std::bad_alloc();
    }
    at += size;
  }
  const Bytes tail = cursor.take(uint64_t(out.size - at));
  std::memcpy(out.data + at, tail.data, size_t(tail.size));
  return out;
}

void load_zstd(const Library& library) {
  find_zstd(library);
  try_sample(zstd, {40, 181, 47,  253, 32,  240, 109, 0,   0,  48,  104,
                    53, 102, 101, 101, 100, 1,   0,   231, 80, 165, 8},
             40);
}

void load_lz4(const Library& library) {
  library.find("LZ4_decompress_safe", lz4_decompress);
  try_sample(lz4, {0,   0,   0,  0,   0,   0,   0,   240, 0, 0,   0,  240, 0,   0,   0,   16,
                   111, 104, 53, 102, 101, 101, 100, 6,   0, 210, 80, 53,  102, 101, 101, 100},
             40);
}

void load_blosc(const Library& library) {
  library.find("blosc_cbuffer_validate", blosc_validate);
  library.find("blosc_decompress_ctx", blosc_decompress);
  try_sample(blosc, {2,   1,   33,  1, 240, 0,   0,  0,  240, 0,   0,   0,   40, 0,
                     0,   0,   20,  0, 0,   0,   16, 0,  0,   0,   111, 104, 53, 102,
                     101, 101, 100, 6, 0,   210, 80, 53, 102, 101, 101, 100},
             40);
}

void load_bitshuffle(const Library& library) {
  find_zstd(library);
  library.find("LZ4_decompress_safe", lz4_decompress);
  library.find("bshuf_untrans_bit_elem", untranspose_bits);
  try_sample(bitshuffle,
             {0,   0,   0,   0,   0,  0,  0, 240, 0,  0, 32, 0, 0,  0,   0,   56,  63, 154,
              166, 105, 3,   0,   8,  63, 4, 65,  16, 3, 0,  8, 63, 190, 239, 251, 3,  0,
              8,   15,  59,  0,   10, 79, 4, 130, 32, 8, 3,  0, 8,  31,  255, 1,   0,  10,
              63,  125, 223, 247, 3,  0,  8, 31,  0,  1, 0,  5, 80, 0,   0,   0,   0,  0},
             40, {0, 4, 1, 0, 2});
  try_sample(bitshuffle,
             {0,   0,   0,   0,  0,   0,   0,   240, 0,   0,   32,  0,   0,  0,   0,   49,  40,
              181, 47,  253, 32, 240, 69,  1,   0,   136, 154, 166, 105, 4,  65,  16,  190, 239,
              251, 130, 32,  8,  255, 125, 223, 247, 0,   9,   0,   184, 91, 232, 194, 193, 221,
              23,  196, 128, 21, 182, 178, 1,   8,   7,   8,   135, 161, 27, 2},
             40, {0, 4, 1, 0, 3});
}

}  // namespace h5feed
