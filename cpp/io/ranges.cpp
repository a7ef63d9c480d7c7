#include "io/ranges.h"

#include <algorithm>
#include <chrono>

#include "io/gather.h"
#include "runtime/bytes.h"
#include "runtime/error.h"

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

Span next_span(const Range* begin, const Range* end) {
  Span span{begin, begin + 1, begin->size};
  for (; span.end < end; ++span.end) {
    const int64_t start = span.end->offset - begin->offset;
    const int64_t size = std::max(span.size, start + span.end->size);
    const bool small = span.end->size <= kMaxStaged && span.end[-1].size <= kMaxStaged;
    const bool near = small && start - span.size <= kMaxGap && size <= kMaxMerged;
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
// has many requests in flight.
class Reader {
 public:
  Reader(Files& files, Warmth& warmth) : files_(files), warmth_(warmth) {}

  // All the ranges are in one file.
  void read(Range* begin, Range* end) {
    current_ = begin;
    auto file = files_.acquire(begin->file);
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
      const Span span = next_span(range, end);
      current_ = range;
      if (!read_now(*file, span)) {
        file->prefetch(range->offset, span.size);
        late.push_back(span);
      }
      range = span.end;
    }
    if (late.empty()) return file->check();
    waiting_.push_back({std::move(file), std::move(late)});
    if (waiting_.size() == kMaxWaitingFiles) finish();
  }

  void finish() {
    for (const auto& [file, spans] : waiting_) {
      for (const Span& span : spans) {
        current_ = span.begin;
        std::byte* bytes = target(span);
        file->read(span.begin->offset, span.size, bytes);
        deliver(span, bytes);
      }
      file->check();
    }
    waiting_.clear();
  }

  const Range* current() const { return current_; }

 private:
  bool read_now(Descriptor& file, const Span& span) {
    std::byte* bytes = target(span);
    const int64_t got = file.read_cached(span.begin->offset, span.size, bytes);
    if (got == span.size) {
      warmth_.hit(span.end - span.begin);
    } else if (got >= 0) {
      warmth_.miss();
      return false;
    } else if (slow_) {
      return false;
    } else {
      // The system cannot say what is cached, so the clock has to.
      const auto started = std::chrono::steady_clock::now();
      file.read(span.begin->offset, span.size, bytes);
      const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - started;
      const bool slow = took.count() > 40000 + 2 * span.size;
      // One slow read may be the scheduler's doing.
      slow_ = slow && last_was_slow_;
      last_was_slow_ = slow;
      slow_ ? warmth_.miss() : warmth_.hit(span.end - span.begin);
    }
    deliver(span, bytes);
    return true;
  }

  std::byte* target(const Span& span) const {
    if (span.direct()) return span.begin->target();
    thread_local Scratch scratch;
    return scratch.reserve(std::max(span.size, kMaxRange));
  }

  void deliver(const Span& span, const std::byte* bytes) const {
    if (span.direct()) return;
    for (const Range* range = span.begin; range < span.end; ++range) {
      range->deliver(bytes + (range->offset - span.begin->offset));
    }
  }

  Files& files_;
  std::list<std::vector<Range>> dense_;
  Warmth& warmth_;
  const Range* current_ = nullptr;
  bool slow_ = false;
  bool last_was_slow_ = false;
  std::vector<std::pair<std::shared_ptr<Descriptor>, std::vector<Span>>> waiting_;
};

}  // namespace

void read_ranges(Files& files, Range* begin, Range* end, Warmth& warmth, int64_t read) {
  Reader reader(files, warmth);
  try {
    while (begin < end) {
      Range* stop = std::find_if(begin, end, [&](const Range& r) { return r.file != begin->file; });
      reader.read(begin, stop);
      begin = stop;
    }
    reader.finish();
  } catch (ReadError& error) {
    error.site = {reader.current()->file, reader.current()->array, read};
    throw;
  }
}

void read_one(Files& files, Site site, int64_t offset, Bytes out) {
  try {
    const auto descriptor = files.acquire(site.file);
    descriptor->read(offset, out.size, out.data);
    descriptor->check();
  } catch (ReadError& error) {
    error.site = site;
    throw;
  }
}

}  // namespace h5feed
