#include "convert/copy.h"

#include <algorithm>
#include <cstdlib>

namespace h5feed {
namespace {

constexpr int64_t kShortLine = 8;
constexpr int64_t kBlock = 256;       // values: few enough to stay in the first-level cache
constexpr int64_t kWidestValue = 32;  // a complex long double

}  // namespace

void merge_loops(std::vector<Loop>& loops) {
  for (size_t i = loops.size(); i-- > 1;) {
    const Loop& outer = loops[i - 1];
    Loop& inner = loops[i];
    if (outer.list || inner.list || outer.src != inner.count * inner.src ||
        outer.dst != inner.count * inner.dst || outer.scale != inner.count * inner.scale) {
      continue;
    }
    inner.count *= outer.count;
    loops.erase(loops.begin() + std::ptrdiff_t(i - 1));
  }
}

Copy::Copy(const Cast& cast, const Packing& packing, std::vector<Loop> loops, bool padding)
    : cast_(cast),
      packing_(packing),
      padding_(padding),
      raw_(padding || cast.raw),
      outer_(std::move(loops)) {
  for (Loop& loop : outer_) loop.dst *= cast.pitch;
  outer_.insert(outer_.end(), cast.inner.begin(), cast.inner.end());
  for (Loop& loop : outer_) {
    if (padding && cast.fill_count == 1) loop.scale = 0;
    if (padding) loop.src = loop.scale * cast.to.size;
    if (loop.dst >= 0 || loop.list) continue;
    const int64_t last = loop.count - 1;  // a flip reads backwards, so that it can write forwards
    start_ = {1, start_.src + last * loop.src, start_.dst + last * loop.dst,
              start_.scale + last * loop.scale};
    loop = {loop.count, -loop.src, -loop.dst, -loop.scale};
  }
  arrange();
  if (raw_) {
    gather_ = move_kernel(group_ * cast.to.size, line_.src, line_.dst);
    return;
  }
  if (group_ == 1 && (fused_ = fused_kernel(cast, packing, line_))) return;
  const int64_t in = group_ * cast.from.size, out = group_ * cast.to.size;
  if (line_.count > 1 && line_.src != in) gather_ = move_kernel(in, line_.src, in);
  if (line_.count > 1 && line_.dst != out) scatter_ = move_kernel(out, out, line_.dst);
  if (cast.swapped) swap_ = swap_kernel(cast.from);
  Type type = cast.unpacked.size ? cast.unpacked : cast.scales ? cast.scale_type : cast.to;
  convert_ = convert_kernel(cast.from, type);
  if (cast.unpacked.size) {
    if (!packing.stored_limits.empty()) mask_ = mask_kernel(cast.from, type, packing);
    unpack_ = unpack_kernel(type);
    needs_whole_ = packing.whole && type.size == 8 && (cast.to.kind == 'i' || cast.to.kind == 'u');
  }
  if (cast.scales) {
    if (!(type == cast.scale_type)) to_scale_type_ = convert_kernel(type, cast.scale_type);
    affine_ = affine_kernel(type = cast.scale_type);
  }
  if (unpack_ || affine_) narrow_ = convert_kernel(type, cast.to);
}

void Copy::arrange() {
  std::sort(outer_.begin(), outer_.end(),
            [](const Loop& a, const Loop& b) { return std::abs(a.dst) > std::abs(b.dst); });
  merge_loops(outer_);
  const auto peek = [&] { return outer_.empty() || outer_.back().list ? Loop{} : outer_.back(); };
  const auto take = [&] {
    const Loop loop = peek();
    if (!outer_.empty() && !outer_.back().list) outer_.pop_back();
    return loop;
  };
  line_ = take();
  const Loop next = peek();
  const bool packed =
      line_.src == (padding_ ? cast_.to : cast_.from).size && line_.dst == cast_.to.size;
  // A short line, such as the colours of one pixel, moves as one piece or becomes an outer loop.
  const bool joins = line_.count < kShortLine && next.dst == line_.count * line_.dst &&
                     next.scale == line_.count * line_.scale;
  if (packed && (raw_ || joins)) {
    group_ = line_.count;
    line_ = take();
  } else if (line_.count < kShortLine && next.count > line_.count) {
    std::swap(line_, outer_.back());
  }
  std::sort(outer_.begin(), outer_.end(),
            [](const Loop& a, const Loop& b) { return std::abs(a.src) > std::abs(b.src); });
  rows_ = take();
}

void Copy::walk(size_t level, const std::byte* from, std::byte* to, int64_t scale) const {
  if (level < outer_.size()) {
    const Loop& loop = outer_[level];
    for (int64_t i = 0; i < loop.count; ++i) {
      const int64_t index = loop.index_at(i);
      walk(level + 1, padding_ ? from : from + loop.src_at(i), to + index * loop.dst,
           scale + index * loop.scale);
    }
    return;
  }
  copy_lines(from, to, scale, line_, group_);
}

void Copy::run_line(const std::byte* from, int64_t dst, int64_t scale, int64_t count) const {
  Loop line = line_;
  if (group_ == 1) line.count = count;
  copy_lines(padding_ ? nullptr : from + cast_.member, cast_.out + dst * cast_.pitch, scale, line,
             group_ == 1 ? 1 : count);
}

void Copy::copy_lines(const std::byte* from, std::byte* to, int64_t scale, const Loop& line,
                      int64_t group) const {
  to += start_.dst;
  scale += start_.scale;
  from = padding_ ? cast_.fill + (cast_.fill_count > 1 ? scale * cast_.to.size : 0)
                  : from + start_.src;
  bool misfit = fused_ && fused_(cast_, packing_, rows_, line, from, to, scale);
  for (int64_t row = 0; !fused_ && row < rows_.count; ++row) {
    const std::byte* in = from + row * rows_.src;
    std::byte* out = to + row * rows_.dst;
    if (raw_) {
      gather_(in, line.src, out, line.dst, line.count, group * cast_.to.size);
      if (!padding_ && !packing_.terminated.empty()) end_texts(out, line, group);
    } else {
      misfit |= convert_line(in, out, scale + row * rows_.scale, line.count);
    }
  }
  if (misfit) cast_.misfit->store(true, std::memory_order_relaxed);
}

// A member that is an array has the same texts in each of its values, so the first value's serve.
void Copy::end_texts(std::byte* to, const Loop& line, int64_t group) const {
  for (const auto& [start, size] : packing_.terminated) {
    if (start < cast_.member || start + size > cast_.member + cast_.to.size) continue;
    for (int64_t i = 0; i < line.count * group; ++i) {
      std::byte* const text =
          to + i / group * line.dst + i % group * cast_.to.size + start - cast_.member;
      std::fill(std::find(text, text + size, std::byte{0}), text + size, std::byte{0});
    }
  }
}

bool Copy::convert_line(const std::byte* from, std::byte* to, int64_t scale, int64_t length) const {
  alignas(32) std::byte loaded[kBlock * kWidestValue], results[kBlock * kWidestValue];
  alignas(32) std::byte spare[kBlock * sizeof(double)];
  const int64_t in_size = group_ * cast_.from.size, out_size = group_ * cast_.to.size;
  const int64_t most = group_ == 1 ? kBlock : kBlock / kShortLine;
  bool misfit = false;
  for (int64_t done = 0; done < length; done += most) {
    const int64_t steps = std::min(most, length - done), count = steps * group_;
    const std::byte* in = from + done * line_.src;
    std::byte* const out = to + done * line_.dst;
    if (gather_) gather_(in, line_.src, loaded, in_size, steps, in_size), in = loaded;
    if (swap_) swap_(in, loaded, count), in = loaded;
    Convert last = convert_;
    if (narrow_) {
      std::byte* values = spare;
      // A packed array's missing value may be too large for the type that it is unpacked in.
      misfit |= convert_(in, values, count) && !unpack_;
      if (mask_) mask_(in, values, packing_, count);
      if (unpack_) unpack_(values, packing_, count);
      misfit |= needs_whole_ && has_fraction(values, count);
      if (to_scale_type_) to_scale_type_(values, loaded, count), values = loaded;
      const int64_t at = (scale + done * line_.scale) * cast_.scale_type.size;
      if (affine_)
        affine_(values, cast_.offsets + at, cast_.scales + at, line_.scale / group_, count);
      in = values, last = narrow_;
    }
    // The result of `Normalize` is no cast, and may overflow as any arithmetic does.
    misfit |= last(in, scatter_ ? results : out, count) && !affine_;
    if (scatter_) scatter_(results, out_size, out, line_.dst, steps, out_size);
  }
  return misfit;
}

}  // namespace h5feed
