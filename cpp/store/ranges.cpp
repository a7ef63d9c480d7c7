#include "store/ranges.h"

#include <algorithm>
#include <utility>

#include "store/gather.h"

namespace h5feed {
namespace {

// Copying this many unwanted bytes costs less than one more system call.
constexpr int64_t kMaxGap = 2048;
constexpr int64_t kMaxMerged = 256 << 10;
// Merged ranges are copied twice, which for a larger one costs more than its own call.
constexpr int64_t kMaxStaged = 32 << 10;

// The neighbouring ranges that one request reads.
Request merge(const Range* begin, const Range* end, const OpenFile& file, const Latency& latency,
              int64_t table) {
  const bool slow = file.is_remote() || latency.slow();
  const int64_t most_gap = file.is_remote() ? kRemoteGap
                           : slow           ? latency.gap()
                                            : kMaxGap,
                most_size = slow ? kMaxRange : kMaxMerged;
  int64_t merged = begin->size;
  const Range* next = begin + 1;
  for (; next < end; ++next) {
    const int64_t start = next->offset - begin->offset, size = std::max(merged, start + next->size);
    const bool small = slow || (next->size <= kMaxStaged && next[-1].size <= kMaxStaged);
    const bool near = small && start - merged <= most_gap && size <= most_size;
    const bool overlaps = start < merged && size <= 2 * kMaxRange;
    if (!near && !overlaps) break;
    merged = size;
  }
  std::byte* const target = next == begin + 1 && begin->box->direct() ? begin->target() : nullptr;
  return {begin->offset, merged, {begin->file, begin->array, table}, target, begin, next - begin};
}

void append_dense(const Range& range, std::vector<Range>& ranges) {
  if (!range.box->sparse()) return ranges.push_back(range);
  for (const Range& part : range.box->dense_ranges()) {
    ranges.push_back({range.offset + part.offset, part.size, range.dst + part.dst,
                      range.scale + part.scale, part.box, range.file, range.array});
  }
}

struct WantedRanges final : Wanted {
  WantedRanges(Warmth& its_warmth, int64_t its_table) : warmth(its_warmth), table(its_table) {}

  std::vector<Request> requests(size_t nth, OpenFile& file, bool may_map) override {
    Range *begin = files[nth].begin, *end = files[nth].end;
    if (may_map) begin += gather(file, begin, end, warmth);
    if (std::any_of(begin, end, [](const Range& range) { return range.box->sparse(); })) {
      std::vector<Range>& dense = files[nth].dense;
      for (; begin < end; ++begin) append_dense(*begin, dense);
      begin = dense.data(), end = begin + dense.size();
      if (may_map) begin += gather(file, begin, end, warmth);
    }
    std::sort(begin, end, [](const Range& a, const Range& b) { return a.offset < b.offset; });
    std::vector<Request> found;
    while (begin < end)
      begin += found.emplace_back(merge(begin, end, file, warmth.latency, table)).ranges;
    return found;
  }

  void arrived(const Request& request, const std::byte* bytes, OpenFile&) override {
    const auto* const first = static_cast<const Range*>(request.first);
    for (const Range* range = first; !request.target && range < first + request.ranges; ++range) {
      range->deliver(bytes + (range->offset - request.offset));
    }
  }

  struct OfFile {
    Range *begin, *end;
    std::vector<Range> dense;
  };

  Warmth& warmth;
  const int64_t table;
  std::vector<OfFile> files;
};

}  // namespace

void read_ranges(const Access& access, Range* begin, Range* end, int64_t table) {
  WantedRanges wanted(access.warmth, table);
  std::vector<Site> sites;
  for (Range* stop = begin; begin < end; begin = stop) {
    while (stop < end && stop->file == begin->file) ++stop;
    wanted.files.push_back({begin, stop, {}}), sites.push_back({begin->file, begin->array, table});
  }
  read_all(access, sites, wanted);
}

}  // namespace h5feed
