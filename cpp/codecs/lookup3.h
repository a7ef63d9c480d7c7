// Bob Jenkins's lookup3 hash, with a seed of zero, which HDF5 uses as the checksum of its metadata.
#pragma once

#include <cstdint>
#include <string_view>

namespace h5feed {

inline uint32_t lookup3(std::string_view data) {
  const auto rotated = [](uint32_t word, int bits) { return word << bits | word >> (32 - bits); };
  const uint32_t start = 0xDEADBEEF + uint32_t(data.size());
  uint32_t state[3] = {start, start, start};
  while (!data.empty()) {
    const std::string_view block = data.substr(0, 12);
    data.remove_prefix(block.size());
    for (size_t i = 0; i < block.size(); ++i) {
      state[i / 4] += uint32_t(uint8_t(block[i])) << (8 * (i % 4));
    }
    size_t turn = 0;
    if (!data.empty()) {
      for (const int bits : {4, 6, 8, 16, 19, 4}) {
        uint32_t &word = state[turn % 3], &before = state[(turn + 2) % 3];
        word = (word - before) ^ rotated(before, bits);
        before += state[++turn % 3];
      }
    } else {
      for (const int bits : {14, 11, 25, 16, 4, 14, 24}) {
        uint32_t &word = state[(turn + 2) % 3], &before = state[(turn + 1) % 3];
        word = (word ^ before) - rotated(before, bits);
        ++turn;
      }
    }
  }
  return state[2];
}

}  // namespace h5feed
