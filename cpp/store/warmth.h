// A running guess at whether a table's bytes are in the page cache. It only picks the faster way
// to read them, so races between threads do no harm.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "store/latency.h"

namespace h5feed {

class Warmth {
 public:
  // Reads have been served from the cache for long enough to bet on it.
  bool warm() const { return hits_.load(kRelaxed) >= needed_.load(kRelaxed); }
  // A recent read had to wait for the disk.
  bool cold() const { return missed_.load(kRelaxed) && !warm(); }

  void hit(int64_t reads) {
    if (!warm()) hits_.fetch_add(reads, kRelaxed);
  }

  void miss() {
    // Each lost bet raises the bar, so that a partly cached file does not flap.
    if (warm()) needed_.store(std::min(needed_.load(kRelaxed) * 4, kMostNeeded), kRelaxed);
    hits_.store(0, kRelaxed);
    missed_.store(true, kRelaxed);
  }

  // Of the reads that the cache did not serve, or that the system would not say that it could.
  Latency latency;

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  static constexpr int64_t kMostNeeded = 16384;

  std::atomic<int64_t> hits_{0};
  std::atomic<int64_t> needed_{64};
  std::atomic<bool> missed_{false};
};

}  // namespace h5feed
