#include "codecs/registry.h"

#include <cstring>

#include "codecs/decoders.h"

namespace h5feed {
namespace {

int64_t same(int64_t size) { return size; }
int64_t checksummed(int64_t size) { return size + 4; }
int64_t compressed(int64_t size) { return size + size / 8 + 128; }

struct Codec {
  int id;
  Bytes (*decoder)(Bytes in, Bytes out, int64_t parameter);
  int64_t (*growth)(int64_t size);       // the most bytes that encoding makes of `size` bytes
  void (*load)(const Library& library);  // null if the decoder needs no library
};

constexpr Codec kCodecs[] = {
    {1, gzip, compressed, load_deflate},
    {2, shuffle, same, nullptr},
    {3, fletcher32, checksummed, nullptr},
    {32000, lzf, compressed, nullptr},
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
    return codec.decoder(in, out, zip ? word : filter.parameter);
  }
};

}  // namespace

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
