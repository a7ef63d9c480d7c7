#include "gather.h"

#ifdef __linux__

#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>

#include "scratch.h"

namespace h5feed {
namespace {

constexpr int kGroup = 256;  // few enough that what is prefetched is still in the CPU's cache
constexpr int64_t kPrefetched = 512;
constexpr int64_t kStaged = 256 << 10;

std::atomic<bool> refused{false};

// Whether this thread has waited for the disk in a page fault since it last asked.
bool faulted() {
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

}  // namespace

bool can_gather() { return !refused.load(std::memory_order_relaxed); }

const Range* gather(Descriptor& file, const Range* begin, const Range* end, std::byte* out,
                    Warmth& warmth) {
  const std::byte* const base = file.mapping(end - begin);
  if (base == nullptr) return begin;
  thread_local Scratch scratch;
  std::byte* const stage = scratch.reserve(kStaged + kMaxRange);
  const pid_t self = getpid();

  while (begin < end) {
    // The kernel pins the pages of each destination, which costs far more than a second copy of
    // a small range. So ranges go straight to the output only where they follow one another.
    const Range* stop = begin + std::min<std::ptrdiff_t>(end - begin, kGroup);
    int64_t breaks = 0, wanted = 0;
    bool direct = true;
    for (const Range* range = begin; range < stop; ++range) {
      direct = direct && !range->box;
      breaks += range > begin && range->dst != range[-1].dst + range[-1].size;
      wanted += range->size;
    }
    direct = direct && breaks * 4096 <= wanted;

    iovec sources[kGroup], targets[kGroup];
    int source_count = 0, target_count = 0;
    int64_t total = 0;
    const Range* range = begin;
    for (; range < stop && (direct || total < kStaged); ++range) {
      if (range->offset + range->size > file.size()) return begin;
      const std::byte* source = base + range->offset;
      // A prefetch never faults, and lets the cache misses of many rows overlap.
      const int64_t ahead = std::min(range->size, kPrefetched);
      for (int64_t at = 0; at < ahead; at += 64) __builtin_prefetch(source + at);
      __builtin_prefetch(source + ahead - 1);
      append(sources, source_count, source, range->size);
      append(targets, target_count, direct ? out + range->dst : stage + total, range->size);
      total += range->size;
    }
    stop = range;

    const auto started = std::chrono::steady_clock::now();
    const ssize_t moved = process_vm_writev(self, sources, (unsigned long)source_count, targets,
                                            (unsigned long)target_count, 0);
    if (moved != total) {
      if (moved < 0 && errno != EFAULT && errno != ENOMEM && errno != EINTR) refused = true;
      return begin;
    }
    const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - started;
    if (!direct) {
      for (const std::byte* bytes = stage; begin < stop; bytes += begin++->size) {
        begin->deliver(bytes, out);
      }
    }
    begin = stop;
    if (took.count() > 50000 + total + 500 * source_count && faulted()) {
      warmth.miss();
      break;
    }
  }
  return begin;
}

}  // namespace h5feed

#else

namespace h5feed {

bool can_gather() { return false; }

const Range* gather(Descriptor&, const Range* begin, const Range*, std::byte*, Warmth&) {
  return begin;
}

}  // namespace h5feed

#endif
