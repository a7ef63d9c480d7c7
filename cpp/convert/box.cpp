#include "convert/box.h"

#include <algorithm>
#include <cstring>

namespace h5feed {
namespace {

// With the size known at compile time, memcpy is one move.
template <size_t Run>
void copy_runs(const Loop& loop, int64_t first, int64_t count, size_t run, const std::byte* from,
               std::byte* to) {
  const size_t size = Run ? Run : run;
  if (loop.src_list) {
    const int64_t* src = loop.src_list + first;
    const int64_t* dst = loop.dst_list + first;
    const int64_t src0 = src[0], dst0 = dst[0];
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + (dst[i] - dst0), from + (src[i] - src0), size);
    }
    return;
  }
  const int64_t src_step = loop.src_step, dst_step = loop.dst_step;
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * dst_step, from + i * src_step, size);
}

void fill_from(const Box& box, size_t level, const std::string& element, bool zero, std::byte* to) {
  if (level < box.loops.size()) {
    const Loop& loop = box.loops[level];
    for (int64_t i = 0; i < loop.count; ++i) {
      fill_from(box, level + 1, element, zero, to + loop.dst(i));
    }
  } else if (zero) {
    std::memset(to, 0, size_t(box.run));
  } else {
    for (size_t at = 0; at < size_t(box.run); at += element.size()) {
      std::memcpy(to + at, element.data(), element.size());
    }
  }
}

}  // namespace

void Box::simplify() {
  std::sort(loops.begin(), loops.end(),
            [](const Loop& a, const Loop& b) { return a.src_step > b.src_step; });
  while (!loops.empty()) {
    const Loop& inner = loops.back();
    if (inner.src_list || inner.src_step != run || inner.dst_step != run) break;
    run *= inner.count;
    loops.pop_back();
  }
  for (size_t i = loops.size(); i-- > 1;) {
    const Loop& outer = loops[i - 1];
    Loop& inner = loops[i];
    if (outer.src_list || inner.src_list) continue;
    if (outer.src_step != inner.count * inner.src_step) continue;
    if (outer.dst_step != inner.count * inner.dst_step) continue;
    inner.count *= outer.count;
    loops.erase(loops.begin() + std::ptrdiff_t(i - 1));
  }
}

int64_t Box::bytes() const {
  int64_t total = run;
  for (const Loop& loop : loops) total *= loop.count;
  return total;
}

void Box::copy(const std::byte* block, std::byte* out) const {
  if (loops.empty()) {
    std::memcpy(out + dst, block + src, size_t(run));
  } else {
    copy_steps(0, 0, loops[0].count, block + src, out + dst);
  }
}

void Box::copy_steps(size_t level, int64_t first, int64_t count, const std::byte* from,
                     std::byte* to) const {
  const Loop& loop = loops[level];
  if (level + 1 < loops.size()) {
    const int64_t src0 = loop.src(first), dst0 = loop.dst(first);
    for (int64_t i = first; i < first + count; ++i) {
      copy_steps(level + 1, 0, loops[level + 1].count, from + (loop.src(i) - src0),
                 to + (loop.dst(i) - dst0));
    }
    return;
  }
  switch (run) {
    case 1:
      return copy_runs<1>(loop, first, count, 1, from, to);
    case 2:
      return copy_runs<2>(loop, first, count, 2, from, to);
    case 4:
      return copy_runs<4>(loop, first, count, 4, from, to);
    case 8:
      return copy_runs<8>(loop, first, count, 8, from, to);
    default:
      return copy_runs<0>(loop, first, count, size_t(run), from, to);
  }
}

void Box::fill(const std::string& element, std::byte* out) const {
  const bool zero = element.find_first_not_of('\0') == std::string::npos;
  fill_from(*this, 0, element, zero, out + dst);
}

}  // namespace h5feed
