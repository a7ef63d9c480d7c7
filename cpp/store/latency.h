// A running guess at whether requests to some storage wait for long, and so should overlap. It only
// picks the faster way to read, so races between threads do no harm.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

namespace h5feed {

class Latency {
 public:
  // Makes a request that moves `size` bytes, and returns the nanoseconds that it took.
  template <class Request>
  int64_t time(int64_t size, Request request) {
    const auto started = std::chrono::steady_clock::now();
    request();
    const int64_t took =
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - started).count();
    note(took - 2 * size);  // moving a cached byte takes less than two nanoseconds
    return took;
  }

  bool slow() const { return score_.load(kRelaxed) >= 2 * kWait; }

  // So many requests in flight keep a core busy with making them.
  size_t depth() const {
    return size_t(std::clamp<int64_t>(nanoseconds_.load(kRelaxed) / kRequestCost, 1, kMostDepth));
  }

  // Reading so many unwanted bytes costs about as much as one more request.
  int64_t gap() const { return std::min(nanoseconds_.load(kRelaxed) / 64, kMostGap); }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  // In nanoseconds. A local SSD answers sooner than the first, and hints serve it well.
  static constexpr int64_t kLong = 300'000, kRequestCost = 16'000;
  static constexpr int64_t kMostDepth = 128, kMostGap = 256 << 10;
  // One long wait may be the scheduler's doing, so it takes two. After that, one in five is enough.
  static constexpr int kWait = 4, kMostScore = 64;

  void note(int64_t waited) {
    const int score = score_.load(kRelaxed);
    if (waited < kLong) {
      if (score > 0) score_.store(score - 1, kRelaxed);
      return;
    }
    score_.store(std::min(score + kWait, kMostScore), kRelaxed);
    // It follows the shortest waits, because longer ones may have queued behind our own requests.
    const int64_t known = nanoseconds_.load(kRelaxed);
    nanoseconds_.store(known ? std::min(waited, known + known / 32) : waited, kRelaxed);
  }

  std::atomic<int> score_{0};
  std::atomic<int64_t> nanoseconds_{0};
};

}  // namespace h5feed
