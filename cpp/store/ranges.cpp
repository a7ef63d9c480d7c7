#include "store/ranges.h"

#include <algorithm>
#include <utility>

#include "runtime/bytes.h"
#include "runtime/error.h"
#include "runtime/overlap.h"
#include "store/gather.h"

namespace h5feed {
namespace {

// Copying this many unwanted bytes costs less than one more system call.
constexpr int64_t kMaxGap = 2048;
constexpr int64_t kMaxMerged = 256 << 10;
// Merged ranges are copied twice, which for a larger one costs more than its own call.
constexpr int64_t kMaxStaged = 32 << 10;
// Files that are kept open while the disk works on their prefetched ranges.
constexpr size_t kMaxWaitingFiles = 8;

// Neighbouring ranges that one system call reads.
struct Span {
  const Range* begin;
  const Range* end;
  int64_t size;

  bool direct() const { return end - begin == 1 && begin->box->direct(); }
};

Span next_span(const Range* begin, const Range* end, const Latency& latency) {
  const bool slow = latency.slow();
  const int64_t most_gap = slow ? latency.gap() : kMaxGap,
                most_size = slow ? kMaxRange : kMaxMerged;
  Span span{begin, begin + 1, begin->size};
  for (; span.end < end; ++span.end) {
    const int64_t start = span.end->offset - begin->offset;
    const int64_t size = std::max(span.size, start + span.end->size);
    const bool small = slow || (span.end->size <= kMaxStaged && span.end[-1].size <= kMaxStaged);
    const bool near = small && start - span.size <= most_gap && size <= most_size;
    const bool overlaps = start < span.size && size <= 2 * kMaxRange;
    if (!near && !overlaps) break;
    span.size = size;
  }
  return span;
}

void append_dense(const Range& range, std::vector<Range>& ranges) {
  if (!range.box->sparse()) return ranges.push_back(range);
  for (const Range& part : range.box->dense_ranges()) {
    ranges.push_back({range.offset + part.offset, part.size, range.dst + part.dst,
                      range.scale + part.scale, part.box, range.file, range.array});
  }
}

// Reads what is cached at once. The rest is prefetched first and read afterwards, so that the disk
// has many requests in flight. If requests wait for long all the same, they are made on many
// threads, because hints do nothing on much cluster storage.
class Reader {
 public:
  Reader(Files& files, Warmth& warmth, int64_t table)
      : files_(files), warmth_(warmth), table_(table) {}

  // All the ranges are in one file.
  void read(Range* begin, Range* end) {
    auto file = naming(*begin, [&] { return files_.acquire(begin->file); });
    const Range& first = *begin;
    begin += gather(*file, begin, end, warmth_);
    if (std::any_of(begin, end, [](const Range& range) { return range.box->sparse(); })) {
      std::vector<Range>& dense = dense_.emplace_back();
      for (; begin < end; ++begin) append_dense(*begin, dense);
      begin = dense.data(), end = begin + dense.size();
      begin += gather(*file, begin, end, warmth_);
    }
    std::sort(begin, end, [](const Range& a, const Range& b) { return a.offset < b.offset; });
    std::vector<Span> late;
    for (const Range* range = begin; range < end;) {
      const Span span = next_span(range, end, warmth_.latency);
      if (!naming(*range, [&] { return read_now(*file, span); })) {
        if (!warmth_.latency.slow()) file->prefetch(range->offset, span.size);
        late.push_back(span);
      }
      range = span.end;
    }
    if (late.empty()) return naming(first, [&] { files_.check(*file); });
    waiting_.push_back({std::move(file), std::move(late)});
    if (waiting_.size() == kMaxWaitingFiles) finish();
  }

  void finish() {
    for (const auto& waiting : waiting_) {
      const Descriptor& file = *waiting.first;
      const std::vector<Span>& spans = waiting.second;
      size_t done = 0;
      while (done < spans.size() && !warmth_.latency.slow()) wait_for(file, spans[done++]);
      overlap(spans.size() - done, warmth_.latency.depth(),
              [&](size_t i) { wait_for(file, spans[done + i]); });
      naming(*spans.back().begin, [&] { files_.check(file); });
    }
    waiting_.clear();
  }

 private:
  // Runs `body`, and has any error say that it concerns this range.
  template <class Body>
  auto naming(const Range& range, Body body) const -> decltype(body()) {
    try {
      return body();
    } catch (ReadError& error) {
      error.site = {range.file, range.array, table_};
      throw;
    }
  }

  // Returns whether it took longer than a cached read would.
  bool wait_for(const Descriptor& file, const Span& span) const {
    std::byte* bytes = target(span);
    const bool waited = naming(*span.begin, [&] {
      return file.read_timed(span.begin->offset, span.size, bytes, warmth_);
    });
    deliver(span, bytes);
    return waited;
  }

  bool read_now(Descriptor& file, const Span& span) {
    std::byte* bytes = target(span);
    const int64_t got = file.read_cached(span.begin->offset, span.size, bytes);
    if (got == span.size) {
      warmth_.hit(span.end - span.begin);
      deliver(span, bytes);
      return true;
    }
    if (got >= 0) warmth_.miss();
    if (got >= 0 || uncached_ || warmth_.latency.slow()) return false;
    // The system cannot say what is cached, so the clock has to. One slow read may be the
    // scheduler's doing.
    const bool waited = wait_for(file, span);
    uncached_ = std::exchange(last_waited_, waited) && waited;
    uncached_ ? warmth_.miss() : warmth_.hit(span.end - span.begin);
    return true;
  }

  static std::byte* target(const Span& span) {
    if (span.direct()) return span.begin->target();
    thread_local Scratch scratch;
    return scratch.reserve(std::max(span.size, kMaxRange));
  }

  static void deliver(const Span& span, const std::byte* bytes) {
    if (span.direct()) return;
    for (const Range* range = span.begin; range < span.end; ++range) {
      range->deliver(bytes + (range->offset - span.begin->offset));
    }
  }

  Files& files_;
  Warmth& warmth_;
  const int64_t table_;
  std::list<std::vector<Range>> dense_;
  bool uncached_ = false, last_waited_ = false;
  std::vector<std::pair<std::shared_ptr<Descriptor>, std::vector<Span>>> waiting_;
};

}  // namespace

void read_ranges(Files& files, Range* begin, Range* end, Warmth& warmth, int64_t table) {
  const auto end_of_file = [end](Range* first) {
    return std::find_if(first, end,
                        [first](const Range& each) { return each.file != first->file; });
  };
  Reader reader(files, warmth, table);
  while (begin < end && !files.slow(warmth)) {
    Range* const stop = end_of_file(begin);
    reader.read(std::exchange(begin, stop), stop);
  }
  std::vector<Range*> borders;
  for (; begin < end; begin = end_of_file(begin)) borders.push_back(begin);
  if (!borders.empty()) {
    borders.push_back(end);
    overlap(borders.size() - 1, files.depth(warmth), [&](size_t i) {
      Reader own(files, warmth, table);
      own.read(borders[i], borders[i + 1]);
      own.finish();
    });
  }
  reader.finish();
}

void read_one(Files& files, Site site, int64_t offset, Bytes out) {
  try {
    const auto descriptor = files.acquire(site.file);
    descriptor->read(offset, out.size, out.data);
    files.check(*descriptor);
  } catch (ReadError& error) {
    error.site = site;
    throw;
  }
}

}  // namespace h5feed
