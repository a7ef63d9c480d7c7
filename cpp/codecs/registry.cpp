#include "codecs/registry.h"

#include <algorithm>
#include <cstring>

#include "codecs/decoders.h"

namespace h5feed {
namespace {

int64_t same(int64_t size) { return size; }
int64_t checksummed(int64_t size) { return size + 4; }
int64_t compressed(int64_t size) { return size + size / 8 + 128; }
// Each block has a header of four bytes, and a file may ask for blocks of a single byte.
int64_t in_blocks(int64_t size) { return std::min(5 * size, kMaxSize / 8) + 128; }

struct Codec {
  int id;
  Decoder* decoder;
  int64_t (*growth)(int64_t size);       // the most bytes that encoding makes of `size` bytes
  void (*load)(const Library& library);  // null if the decoder needs no library
};

constexpr Codec kCodecs[] = {
    {1, gzip, compressed, load_deflate},
    {2, shuffle, same, nullptr},
    {3, fletcher32, checksummed, nullptr},
    {32000, lzf, compressed, nullptr},
    {32001, blosc, compressed, load_blosc},
    {32004, lz4, in_blocks, load_lz4},
    {32008, bitshuffle, in_blocks, load_bitshuffle},
    {32015, zstd, compressed, load_zstd},
    {kZipDeflate, zip_deflate, compressed, load_deflate},
};

const Codec& codec_for(int id) {
  for (const Codec& codec : kCodecs) {
    if (codec.id == id) return codec;
  }
  throw std::invalid_argument("unknown filter");
}

struct Decoding {
  const std::vector<Filter>& filters;
  uint32_t word;
  Bytes stored;

  // Undoes the filters from `index` on, into `out` where that takes a copy.
  Bytes undo(size_t index, Bytes out, std::vector<Scratch>& spare) const {
    if (index == filters.size()) return stored;
    const Filter& filter = filters[index];
    const bool zip = filter.id == kZipDeflate;
    if (!zip && (word >> index & 1)) return undo(index + 1, out, spare);
    const Codec& codec = codec_for(filter.id);
    Bytes in = stored;
    if (index + 1 < filters.size()) {
      const int64_t room = codec.growth(out.size);
      in = undo(index + 1, {spare[index].reserve(room), room}, spare);
    }
    const int64_t crc = word;
    const View<int64_t> listed{filter.parameters.data(), int64_t(filter.parameters.size())};
    return codec.decoder(in, out, {zip ? View<int64_t>{&crc, 1} : listed});
  }
};

}  // namespace

void try_sample(Decoder* decoder, std::vector<uint8_t> sample, size_t repeats,
                std::initializer_list<int64_t> parameters) {
  std::string expected, text(6 * repeats, '\0');
  while (expected.size() < text.size()) expected += "h5feed";
  const Bytes result =
      decoder({reinterpret_cast<std::byte*>(sample.data()), int64_t(sample.size())},
              {reinterpret_cast<std::byte*>(text.data()), int64_t(text.size())},
              {{parameters.begin(), int64_t(parameters.size())}});
  if (std::string(reinterpret_cast<char*>(result.data), size_t(result.size)) != expected) {
    throw std::runtime_error("its library decodes a known sample wrongly");
  }
}

std::string load_codec(int id, const std::string& path) {
  const Codec& codec = codec_for(id);
  try {
    if (codec.load) codec.load(Library(path));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void decode(const std::vector<Filter>& filters, uint32_t word, Bytes stored, Bytes out) {
  require(filters.size() <= 32, "a chunk has at most 32 filters");
  std::vector<Scratch> spare(filters.size());
  const Bytes result = Decoding{filters, word, stored}.undo(0, out, spare);
  if (result.size != out.size) {
    damaged("it decodes to " + std::to_string(result.size) + " bytes instead of " +
            std::to_string(out.size));
  }
  if (result.data != out.data) std::memcpy(out.data, result.data, size_t(out.size));
}

}  // namespace h5feed
