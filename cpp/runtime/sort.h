// A radix sort. Comparing a batch's shuffled numbers takes several times as long, because the CPU
// cannot predict the branches.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "runtime/bytes.h"

namespace h5feed {

// The positions of `keys` in rising order of their unsigned values. Equal keys keep their order.
inline std::vector<int64_t> stable_order(View<int64_t> keys) {
  std::vector<int64_t> order(size_t(keys.size)), next(order.size());
  std::iota(order.begin(), order.end(), 0);
  uint64_t differing = 0;
  for (const int64_t i : order) differing |= uint64_t(keys.data[i] ^ keys.data[0]);
  for (int shift = 0; differing != 0; shift += 8, differing >>= 8) {
    const auto digit = [&](int64_t i) { return size_t(uint64_t(keys.data[i]) >> shift & 255); };
    std::array<size_t, 257> starts{};
    for (const int64_t i : order) ++starts[digit(i) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const int64_t i : order) next[starts[digit(i)]++] = i;
    order.swap(next);
  }
  return order;
}

}  // namespace h5feed
