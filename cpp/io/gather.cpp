#include "io/gather.h"

#ifdef __linux__

#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>

#include "io/guard.h"
#include "runtime/scratch.h"

namespace h5feed {
namespace {

constexpr int kGroup = 256;  // few enough that what is prefetched is still in the CPU's cache
constexpr int64_t kPrefetched = 512;
constexpr int kRangesAhead = 8;
constexpr int64_t kStaged = 256 << 10;
// A few batches of this size, read ahead, overflow the CPU's cache before they are used.
constexpr int64_t kStreamedOutput = 8 << 20;
constexpr int64_t kStreamedRange = 16 << 10;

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

// Like memcpy, but writes past the CPU's cache, which spares it reading the target first.
void stream(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  done = std::min(size, size_t(-reinterpret_cast<uintptr_t>(to) % 64));
  std::memcpy(to, from, done);
  for (; size - done >= 64; done += 64) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}

// Runs under a guard.
void copy_here(const std::byte* base, const Range* begin, const Range* end, Bytes out) {
  const Range* ahead = begin;
  for (const Range* range = begin; range < end; ++range) {
    while (ahead < end && ahead - range < kRangesAhead) prefetch(base, *ahead++);
    if (out.size >= kStreamedOutput && range->size >= kStreamedRange && !range->box) {
      stream(out.data + range->dst, base + range->offset, size_t(range->size));
    } else {
      range->deliver(base + range->offset, out.data);
    }
  }
}

// Delivers up to kGroup ranges, in as few system calls as the staging buffer allows.
bool copy_in_kernel(const std::byte* base, const Range* begin, const Range* end, std::byte* out) {
  // The kernel pins the pages of each destination, which costs far more than a second copy of a
  // small range. So ranges go straight to the output only where they follow one another.
  int64_t breaks = 0, wanted = 0;
  bool direct = true;
  for (const Range* range = begin; range < end; ++range) {
    direct = direct && !range->box;
    breaks += range > begin && range->dst != range[-1].dst + range[-1].size;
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
      append(targets, target_count, direct ? out + stop->dst : stage + total, stop->size);
      total += stop->size;
    }
    const ssize_t moved = process_vm_writev(getpid(), sources, (unsigned long)source_count, targets,
                                            (unsigned long)target_count, 0);
    if (moved != total) {
      if (moved < 0 && errno != EFAULT && errno != ENOMEM && errno != EINTR) refused = true;
      return false;
    }
    for (const std::byte* bytes = stage; !direct && begin < stop; bytes += begin++->size) {
      begin->deliver(bytes, out);
    }
    begin = stop;
  }
  return true;
}

}  // namespace

bool can_gather() { return !refused.load(std::memory_order_relaxed); }

const Range* gather(Descriptor& file, const Range* begin, const Range* end, Bytes out,
                    Warmth& warmth) {
  const std::byte* const base = file.mapping(end - begin);
  if (base == nullptr) return begin;
  while (begin < end) {
    const Range* const stop = begin + std::min<std::ptrdiff_t>(end - begin, kGroup);
    int64_t cached_ns = 50000;  // more than the group takes if it needs no disk
    for (const Range* range = begin; range < stop; ++range) {
      if (range->offset + range->size > file.size()) return begin;
      cached_ns += range->size + 500;
    }
    const auto started = std::chrono::steady_clock::now();
    const Guarded copy = guarded([&] { copy_here(base, begin, stop, out); });
    if (copy == Guarded::faulted) break;
    if (copy == Guarded::unavailable && !copy_in_kernel(base, begin, stop, out.data)) break;
    begin = stop;
    const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - started;
    if (took.count() > cached_ns && waited_for_disk()) {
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

const Range* gather(Descriptor&, const Range* begin, const Range*, Bytes, Warmth&) { return begin; }

}  // namespace h5feed

#endif
