#include "convert/range.h"

#include <algorithm>

namespace h5feed {
namespace {

// Reading this many unwanted bytes costs about as much as one more range.
constexpr int64_t kMaxGap = 256;
// Runs this long are read straight to their place, without a second copy.
constexpr int64_t kLongRun = 4096;

class Cutter {
 public:
  Cutter(const Box& box, int32_t file, int32_t array, std::vector<Range>& ranges)
      : box_(box), file_(file), array_(array), ranges_(ranges), span_(box.run) {
    // Loops inside `level_` are dense, and lie whole within one range of `span_` bytes.
    level_ = box.loops.size();
    if (box.run >= kLongRun) return;
    while (level_ > 0) {
      const Loop& loop = box.loops[--level_];
      const int64_t reach = loop.src(loop.count - 1) + span_;
      if (level_ == 0 || reach > kMaxRange || group(loop, 0) < loop.count) break;
      span_ = reach;
    }
  }

  void walk(size_t level, int64_t src, int64_t dst) {
    if (level == box_.loops.size()) return plain(src, dst);
    const Loop& loop = box_.loops[level];
    for (int64_t i = 0; i < loop.count;) {
      const int64_t count = level < level_ ? 1 : group(loop, i);
      if (level < level_ || (count == 1 && level + 1 == box_.loops.size())) {
        walk(level + 1, src + loop.src(i), dst + loop.dst(i));
      } else {
        const int64_t size = loop.src(i + count - 1) - loop.src(i) + span_;
        ranges_.push_back({src + loop.src(i), size, dst + loop.dst(i), &box_, i, int32_t(count),
                           int32_t(level), file_, array_});
      }
      i += count;
    }
  }

 private:
  // How many steps, from `first` on, fit in one range.
  int64_t group(const Loop& loop, int64_t first) const {
    const int64_t most = std::min(loop.count - first, kMaxRange);
    if (!loop.src_list) {
      if (loop.src_step - span_ > kMaxGap) return 1;
      return std::min(most, (kMaxRange - span_) / std::max<int64_t>(loop.src_step, 1) + 1);
    }
    const int64_t* src = loop.src_list + first;
    int64_t count = 1;
    while (count < most && src[count] - src[count - 1] - span_ <= kMaxGap &&
           src[count] - src[0] + span_ <= kMaxRange) {
      ++count;
    }
    return count;
  }

  void plain(int64_t src, int64_t dst) {
    for (int64_t done = 0; done < box_.run; done += kMaxRange) {
      const int64_t size = std::min(kMaxRange, box_.run - done);
      ranges_.push_back({src + done, size, dst + done, nullptr, 0, 0, 0, file_, array_});
    }
  }

  const Box& box_;
  const int32_t file_, array_;
  std::vector<Range>& ranges_;
  int64_t span_;
  size_t level_;
};

}  // namespace

void cut_into_ranges(const Box& box, int64_t offset, int32_t file, int32_t array,
                     std::vector<Range>& ranges) {
  Cutter(box, file, array, ranges).walk(0, offset + box.src, box.dst);
}

}  // namespace h5feed
