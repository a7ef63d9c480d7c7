#include "io/read.h"

#include <algorithm>
#include <chrono>

#include "io/gather.h"
#include "runtime/error.h"
#include "runtime/scratch.h"

namespace h5feed {
namespace {

// Copying this many unwanted bytes costs less than one more system call.
constexpr int64_t kMaxGap = 2048;
constexpr int64_t kMaxMerged = 256 << 10;
// Merged ranges are copied twice, which for a larger one costs more than its own call.
constexpr int64_t kMaxStaged = 32 << 10;
// Files that are kept open while the disk works on their announced ranges.
constexpr size_t kMaxWaitingFiles = 8;

// Neighbouring ranges that one system call reads.
struct Span {
  const Range* begin;
  const Range* end;
  int64_t size;

  bool direct() const { return end - begin == 1 && !begin->box; }
};

Span next_span(const Range* begin, const Range* end) {
  Span span{begin, begin + 1, begin->size};
  for (; span.end < end; ++span.end) {
    const int64_t start = span.end->offset - begin->offset;
    const int64_t size = std::max(span.size, start + span.end->size);
    const bool small = span.end->size <= kMaxStaged && span.end[-1].size <= kMaxStaged;
    if (!small || start - span.size > kMaxGap || size > kMaxMerged) break;
    span.size = size;
  }
  return span;
}

// Reads what is cached at once. The rest is announced first and read afterwards, so that the disk
// has many requests in flight.
class Reader {
 public:
  Reader(Files& files, Bytes out, Warmth& warmth) : files_(files), out_(out), warmth_(warmth) {}

  // All the ranges are in one file.
  void read(Range* begin, Range* end) {
    current_ = begin;
    auto file = files_.acquire(begin->file);
    const auto small = [](const Range& range) { return range.size <= kMaxGathered; };
    if (end - begin > 1 && warmth_.warm() && can_gather() && std::all_of(begin, end, small)) {
      begin += gather(*file, begin, end, out_, warmth_) - begin;
    }
    std::sort(begin, end, [](const Range& a, const Range& b) { return a.offset < b.offset; });
    std::vector<Span> late;
    for (const Range* range = begin; range < end;) {
      const Span span = next_span(range, end);
      current_ = range;
      if (!read_now(*file, span)) {
        file->announce(range->offset, span.size);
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
    if (span.direct()) return out_.data + span.begin->dst;
    thread_local Scratch scratch;
    return scratch.reserve(kMaxRange);
  }

  void deliver(const Span& span, const std::byte* bytes) const {
    if (span.direct()) return;
    for (const Range* range = span.begin; range < span.end; ++range) {
      range->deliver(bytes + (range->offset - span.begin->offset), out_.data);
    }
  }

  Files& files_;
  const Bytes out_;
  Warmth& warmth_;
  const Range* current_ = nullptr;
  bool slow_ = false;
  bool last_was_slow_ = false;
  std::vector<std::pair<std::shared_ptr<Descriptor>, std::vector<Span>>> waiting_;
};

}  // namespace

void read_ranges(Files& files, Range* begin, Range* end, Bytes out, Warmth& warmth) {
  Reader reader(files, out, warmth);
  try {
    while (begin < end) {
      Range* stop = std::find_if(begin, end, [&](const Range& r) { return r.file != begin->file; });
      reader.read(begin, stop);
      begin = stop;
    }
    reader.finish();
  } catch (ReadError& error) {
    error.file = reader.current()->file;
    error.array = reader.current()->array;
    throw;
  }
}

void read_one(Files& files, int32_t file, int32_t array, int64_t offset, int64_t size,
              std::byte* out) {
  try {
    const auto descriptor = files.acquire(file);
    descriptor->read(offset, size, out);
    descriptor->check();
  } catch (ReadError& error) {
    error.file = file;
    error.array = array;
    throw;
  }
}

}  // namespace h5feed
