#include "store/gather.h"

#ifdef __linux__

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "runtime/bytes.h"
#include "runtime/tasks.h"
#include "store/guard.h"

namespace h5feed {
namespace {

constexpr int kGroup = 256;  // few enough that what is prefetched is still in the CPU's cache
constexpr int64_t kPrefetched = 512;
constexpr int kRangesAhead = 8;
// Above this size, pread is as fast as memcpy, and does not have to map each page first. Only a
// copy that streams its output past the CPU's cache is faster.
constexpr int64_t kMaxGathered = 256 << 10;

// Whether this thread has waited for the disk in a page fault since it last asked.
bool waited_for_disk() {
  thread_local long seen = 0;
  rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) != 0) return false;
  return std::exchange(seen, usage.ru_majflt) != usage.ru_majflt;
}

// A prefetch never faults, and lets the cache misses of many rows overlap.
void prefetch(const std::byte* base, const Range& range) {
  const int64_t size = std::min(range.size, kPrefetched);
  for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(base + range.offset + at);
  __builtin_prefetch(base + range.offset + size - 1);
}

// Runs under a guard.
void copy_here(const std::byte* base, const Range* begin, const Range* end) {
  const Range* ahead = begin;
  for (const Range* range = begin; range < end; ++range) {
    while (ahead < end && ahead - range < kRangesAhead) prefetch(base, *ahead++);
    range->deliver(base + range->offset);
  }
}

}  // namespace

bool can_gather() { return true; }

int64_t gather(OpenFile& file, const Range* const first, const Range* end, Warmth& warmth) {
  if (!warmth.warm()) return 0;
  int64_t reads = 0;
  for (const Range* range = first; range < end; ++range) {
    reads += range->box->reads();
    if (!range->box->direct()) continue;
    if (range->size > kMaxGathered ? !range->streams() : end - first == 1) return 0;
  }
  const std::byte* const base = file.mapping(reads);
  const Range* begin = first;
  while (base != nullptr && begin < end) {
    const Range* const stop = begin + std::min<std::ptrdiff_t>(end - begin, kGroup);
    int64_t cached_ns = 50000;  // more than the group takes if it needs no disk
    int64_t touched = 0;
    for (const Range* range = begin; range < stop; ++range) {
      if (range->offset + range->size > file.size()) return begin - first;
      cached_ns += range->cost();
      int64_t size = range->box->stretches() ? range->size : range->box->touched();
      if (range > begin && size == range->size && !range[-1].box->sparse()) {
        // Fields on one array follow each other, and the bytes that they share count once.
        const int64_t from = std::max(range->offset, range[-1].offset);
        const int64_t to = std::min(range->offset + size, range[-1].offset + range[-1].size);
        size -= std::max<int64_t>(to - from, 0);
      }
      touched += size;
    }
    const auto started = std::chrono::steady_clock::now();
    if (!guarded([&] { copy_here(base, begin, stop); })) break;
    begin = stop;
    traffic.bytes += touched;
    const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - started;
    if (took.count() > cached_ns && waited_for_disk()) {
      warmth.miss();
      break;
    }
  }
  return begin - first;
}

}  // namespace h5feed

#else

namespace h5feed {

bool can_gather() { return false; }

int64_t gather(OpenFile&, const Range*, const Range*, Warmth&) { return 0; }

}  // namespace h5feed

#endif
