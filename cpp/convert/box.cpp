#include "convert/box.h"

#include <algorithm>
#include <cstring>

namespace h5feed {
namespace {

// Reading this many unwanted bytes costs about as much as one more range.
constexpr int64_t kMaxGap = 256;
// This many consecutive bytes are a range of their own, so that they are read straight into place.
constexpr int64_t kLongRun = 4096;
// Fewer listed steps than this are not worth a box of their own.
constexpr int64_t kFewSteps = 8;
// A line is arranged as if it had this many elements, which is too many to be treated as short.
constexpr int64_t kLongLine = 64;
constexpr int64_t kStreamedRange = 16 << 10;

// How many steps of a loop, from `first` on, go into one range. Each step wants `bytes` bytes,
// which lie within `span` bytes.
int64_t steps_in_range(const Loop& loop, int64_t first, int64_t bytes, int64_t span, bool dense) {
  if (bytes == span && bytes >= kLongRun) return 1;
  const int64_t most = std::min(loop.count - first, std::max<int64_t>(kMaxRange / bytes, 1));
  if (!loop.list) {
    if (!dense || loop.src == 0) return most;
    if (loop.src - span > kMaxGap || span > kMaxRange) return 1;
    return std::min(most, (kMaxRange - span) / loop.src + 1);
  }
  const Loop::Step* steps = loop.list + first;
  int64_t count = 1;
  while (count < most && steps[count].src - steps[count - 1].src - span <= kMaxGap &&
         steps[count].src - steps->src + span <= kMaxRange) {
    ++count;
  }
  return count >= kFewSteps || count == loop.count ? count : 1;
}

}  // namespace

bool Range::streams() const { return size >= kStreamedRange && box->casts_[0].streams(); }

void Range::deliver(const std::byte* bytes) const {
  if (!box->direct_) return box->copy(bytes, dst, scale, size);
  if (streams()) return stream(target(), bytes, size_t(size));
  std::memcpy(target(), bytes, size_t(size));
}

Box::Box(const std::vector<Cast>& casts, const Packing& packing, int64_t itemsize,
         std::vector<Loop> loops, Source source, const std::byte* fill_value)
    : casts_(casts),
      packing_(packing),
      itemsize_(itemsize),
      loops_(std::move(loops)),
      fill_value_(fill_value),
      span_(itemsize),
      touched_(itemsize) {
  std::sort(loops_.begin(), loops_.end(),
            [](const Loop& a, const Loop& b) { return a.src > b.src; });
  merge_loops(loops_);
  int64_t elements = 1;
  for (auto loop = loops_.rbegin(); loop != loops_.rend(); ++loop) {
    if (!loop->list && loop->src - span_ > kMaxGap) reads_ *= loop->count;
    span_ += loop->src_at(loop->count - 1);
    touched_ = reads_ > 1 ? touched_ * loop->count : span_;
    elements *= loop->count;
  }
  const Cast& first = casts.front();
  direct_ = source == Source::block && casts.size() == 1 && first.raw && first.inner.empty() &&
            packing.terminated.empty() && first.from.size == itemsize && first.pitch == itemsize &&
            (loops_.empty() || (loops_.size() == 1 && loops_[0] == Loop{elements, itemsize, 1}));
  cost_ = elements * itemsize + reads_ * 64;
  copies_.reserve(casts.size());
  for (const Cast& cast : casts) {
    copies_.emplace_back(cast, packing, loops_, source == Source::padding);
    cost_ += elements * cast.to.size / 2;
  }
}

Box::Box(const std::vector<Cast>& casts, const Packing& packing, int64_t itemsize, Source source)
    : Box(casts, packing, itemsize, {{kLongLine, source == Source::block ? itemsize : 0, 1}},
          source) {
  line_ = true, span_ = itemsize;
}

const std::vector<Range>& Box::ranges() const {
  if (ranges_.empty()) ranges_ = cut(false);
  return ranges_;
}

const std::vector<Range>& Box::dense_ranges() const {
  std::call_once(cut_densely_, [&] { dense_ranges_ = cut(true); });
  return dense_ranges_;
}

std::vector<Range> Box::cut(bool dense) const {
  // Find the inner loops that fit in one range whole.
  auto loop = loops_.rbegin();
  int64_t bytes = itemsize_, span = itemsize_;
  for (; loop != loops_.rend(); ++loop) {
    if (steps_in_range(*loop, 0, bytes, span, dense) < loop->count) break;
    bytes *= loop->count;
    span += loop->src_at(loop->count - 1);
  }
  if (loop == loops_.rend()) return {{0, span_, 0, 0, this}};

  // Cut the next loop into stretches. Stretches of one length share a box, unless they are listed.
  std::vector<Range> ranges;
  const Box *single = nullptr, *several = nullptr;
  for (int64_t i = 0, count = 0; i < loop->count; i += count) {
    count = steps_in_range(*loop, i, bytes, span, dense);
    const Box*& part = count == 1 ? single : several;
    if (!part || (count > 1 && (loop->list || i + count == loop->count))) {
      std::vector<Loop> inner(loop.base(), loops_.end());
      if (count > 1) {
        inner.push_back(
            {count, loop->src, loop->dst, loop->scale, loop->list ? loop->list + i : nullptr});
      }
      part = &parts_.emplace_back(casts_, packing_, itemsize_, std::move(inner));
    }
    const int64_t index = loop->index_at(i);
    ranges.push_back({loop->src_at(i), part->span_, index * loop->dst, index * loop->scale, part});
  }

  // Repeat those ranges for each step of the outer loops.
  while (++loop != loops_.rend()) {
    const size_t each = ranges.size();
    ranges.reserve(each * size_t(loop->count));
    for (int64_t i = 1; i < loop->count; ++i) {
      for (size_t j = 0; j < each; ++j) {
        Range& range = ranges.emplace_back(ranges[j]);
        range.offset += loop->src_at(i);
        range.dst += loop->index_at(i) * loop->dst;
        range.scale += loop->index_at(i) * loop->scale;
      }
    }
  }
  return ranges;
}

}  // namespace h5feed
