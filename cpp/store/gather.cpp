#include "store/gather.h"

#ifdef __linux__

#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>

#include "store/guard.h"
#include "runtime/bytes.h"
#include "runtime/tasks.h"

namespace h5feed {
namespace {

constexpr int kGroup = 256;  // few enough that what is prefetched is still in the CPU's cache
constexpr int64_t kPrefetched = 512;
constexpr int kRangesAhead = 8;
constexpr int64_t kStaged = 256 << 10;
// Above this size, pread is as fast as memcpy, and does not have to map each page first. Only a
// copy that streams its output past the CPU's cache is faster, which the kernel's copies do not.
constexpr int64_t kMaxGathered = 256 << 10;

std::atomic<bool> refused{false};

// Whether this thread has waited for the disk in a page fault since it last asked.
bool waited_for_disk() {
  thread_local long seen = 0;
  rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) != 0) return false;
  return std::exchange(seen, usage.ru_majflt) != usage.ru_majflt;
}

void append(iovec* parts, int& count, const std::byte* start, int64_t size) {
  iovec* last = count ? &parts[count - 1] : nullptr;
  if (last && static_cast<std::byte*>(last->iov_base) + last->iov_len == start) {
    last->iov_len += size_t(size);
  } else {
    parts[count++] = {const_cast<std::byte*>(start), size_t(size)};
  }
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

// Delivers up to kGroup ranges, in as few system calls as the staging buffer allows.
bool copy_in_kernel(const std::byte* base, const Range* begin, const Range* end) {
  // The kernel pins the pages of each destination, which costs far more than a second copy of a
  // small range. So ranges go straight to the output only where they follow one another.
  int64_t breaks = 0, wanted = 0;
  bool direct = true;
  for (const Range* range = begin; range < end; ++range) {
    if (range->box->sparse()) return false;
    direct = direct && range->box->direct();
    breaks += direct && range > begin && range->target() != range[-1].target() + range[-1].size;
    wanted += range->size;
  }
  direct = direct && breaks * 4096 <= wanted;
  thread_local Scratch scratch;
  std::byte* const stage = direct ? nullptr : scratch.reserve(kStaged + kMaxRange);

  while (begin < end) {
    iovec sources[kGroup], targets[kGroup];
    int source_count = 0, target_count = 0;
    int64_t total = 0;
    const Range* stop = begin;
    for (; stop < end && (direct || total < kStaged); ++stop) {
      prefetch(base, *stop);
      append(sources, source_count, base + stop->offset, stop->size);
      append(targets, target_count, direct ? stop->target() : stage + total, stop->size);
      total += stop->size;
    }
    const ssize_t moved = process_vm_writev(getpid(), sources, (unsigned long)source_count, targets,
                                            (unsigned long)target_count, 0);
    if (moved != total) {
      if (moved < 0 && errno != EFAULT && errno != ENOMEM && errno != EINTR) refused = true;
      return false;
    }
    for (const std::byte* bytes = stage; !direct && begin < stop; bytes += begin++->size) {
      begin->deliver(bytes);
    }
    begin = stop;
  }
  return true;
}

}  // namespace

bool can_gather() { return !refused.load(std::memory_order_relaxed); }

int64_t gather(Descriptor& file, const Range* const first, const Range* end, Warmth& warmth) {
  if (!warmth.warm() || !can_gather()) return 0;
  int64_t reads = 0;
  bool any_large = false;
  for (const Range* range = first; range < end; ++range) {
    reads += range->box->reads();
    if (!range->box->direct()) continue;
    if (range->size > kMaxGathered) {
      if (!range->streams()) return 0;
      any_large = true;
    } else if (end - first == 1) {
      return 0;
    }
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
    const Guarded copy = guarded([&] { copy_here(base, begin, stop); });
    if (copy == Guarded::faulted) break;
    if (copy == Guarded::unavailable && (any_large || !copy_in_kernel(base, begin, stop))) break;
    begin = stop;
    bytes_read += touched;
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

int64_t gather(Descriptor&, const Range*, const Range*, Warmth&) { return 0; }

}  // namespace h5feed

#endif
