// The filters that need no library.
#include <algorithm>
#include <cstring>

#include "codecs/decoders.h"

namespace h5feed {
namespace {

template <int64_t Width>
void interleave(const std::byte* __restrict in, std::byte* __restrict out, int64_t count,
                int64_t width) {
  const int64_t step = Width ? Width : width;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t b = 0; b < step; ++b) out[i * step + b] = in[b * count + i];
  }
}

// HDF5's variant: big-endian 16-bit words, with sums folded so that only all-zero data gives zero.
uint32_t fletcher32_of(const uint8_t* data, int64_t size) {
  uint64_t low = 0, high = 0;
  const auto fold = [](uint64_t sum) { return sum ? (sum - 1) % 65535 + 1 : 0; };
  for (int64_t at = 0; at + 1 < size;) {
    for (const int64_t stop = std::min(size - 1, at + (1 << 20)); at < stop; at += 2) {
      low += uint64_t(data[at]) << 8 | data[at + 1];
      high += low;
    }
    low = fold(low);
    high = fold(high);
  }
  if (size % 2) {
    low += uint64_t(data[size - 1]) << 8;
    high += low;
  }
  return uint32_t(fold(high) << 16 | fold(low));
}

}  // namespace

Bytes shuffle(Bytes in, Bytes out, Parameters parameters) {
  const int64_t width = parameters[0];
  if (width <= 1 || in.size < 2 * width) return in;
  if (in.size > out.size) damaged("it is longer than the chunk's declared size");
  const int64_t count = in.size / width;
  const auto run = width == 2   ? interleave<2>
                   : width == 4 ? interleave<4>
                   : width == 8 ? interleave<8>
                                : interleave<0>;
  run(in.data, out.data, count, width);
  std::memcpy(out.data + count * width, in.data + count * width, size_t(in.size % width));
  return {out.data, in.size};
}

Bytes fletcher32(Bytes in, Bytes, Parameters) {
  if (in.size < 4) damaged("it is too short to hold its Fletcher-32 checksum");
  const auto* data = reinterpret_cast<const uint8_t*>(in.data);
  const int64_t size = in.size - 4;
  uint32_t stored = 0;
  for (int64_t b = 3; b >= 0; --b) stored = stored << 8 | data[size + b];
  const uint32_t sum = fletcher32_of(data, size);
  // HDF5 before 1.6.3 swapped the bytes of each half, and later versions still accept that.
  const uint32_t swapped = (sum & 0x00FF00FF) << 8 | (sum >> 8 & 0x00FF00FF);
  if (stored != sum && stored != swapped) damaged("its Fletcher-32 checksum does not match");
  return {in.data, size};
}

// Each token is a run of literals (below 32), or the length and distance of an earlier match.
Bytes lzf(Bytes in, Bytes out, Parameters) {
  int64_t read = 0, written = 0;
  const auto next = [&]() -> int64_t {
    if (read == in.size) damaged("its LZF stream is cut short");
    return std::to_integer<int64_t>(in.data[read++]);
  };
  const auto claim = [&](int64_t length) {
    if (length > out.size - written) damaged("it decodes to more than the chunk's declared size");
    written += length;
    return out.data + (written - length);
  };
  while (read < in.size) {
    const int64_t token = next();
    if (token < 32) {
      const int64_t length = token + 1;
      if (length > in.size - read) damaged("its LZF stream is cut short");
      // Where there is room, a copy of fixed size is much faster. Later tokens overwrite the rest.
      const bool roomy = in.size - read >= 32 && out.size - written >= 32;
      std::byte* to = claim(length);
      roomy ? std::memcpy(to, in.data + read, 32) : std::memcpy(to, in.data + read, size_t(length));
      read += length;
      continue;
    }
    const int64_t length = (token >> 5) + (token >> 5 == 7 ? next() : 0) + 2;
    const int64_t distance = ((token & 31) << 8 | next()) + 1;
    if (distance > written) damaged("its LZF stream points before its start");
    std::byte* to = claim(length);
    if (distance >= 8 && out.size - written >= 8) {
      for (int64_t i = 0; i < length; i += 8) std::memcpy(to + i, to + i - distance, 8);
    } else {
      for (int64_t i = 0; i < length; ++i) to[i] = to[i - distance];
    }
  }
  return {out.data, written};
}

}  // namespace h5feed
