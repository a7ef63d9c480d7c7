// A box is nested loops over the elements of one block of bytes, which is an array or a chunk. It
// says nothing of where they start, so all the samples that have its shape share it.
#pragma once

#include <list>
#include <mutex>

#include "convert/copy.h"

namespace h5feed {

class Box;

// A box in its place: the `size` source bytes at `offset` hold its elements.
struct Range {
  int64_t offset, size;
  int64_t dst, scale;  // the first element's position in the output, and in the scales
  const Box* box;
  int32_t file, array;

  // This lets a vector build it in place. A copy from the stack would stall on the recent stores.
  Range(int64_t at = 0, int64_t bytes = 0, int64_t place = 0, int64_t first_scale = 0,
        const Box* its_box = nullptr, int32_t its_file = 0, int32_t its_array = 0)
      : offset(at),
        size(bytes),
        dst(place),
        scale(first_scale),
        box(its_box),
        file(its_file),
        array(its_array) {}

  void deliver(const std::byte* bytes) const;
  // Where the bytes go as they are. Only for a `direct` box.
  std::byte* target() const;
  // Whether `deliver` writes past the CPU's cache. Only for a direct box.
  bool streams() const;
  // Roughly the time that reading it takes, counted in bytes copied.
  int64_t cost() const;
};

// A range holds about this many wanted bytes at most. That bounds scratch memory, and lets threads
// share one large sample.
constexpr int64_t kMaxRange = int64_t{1} << 20;

class Box {
 public:
  enum class Source { block, fill_value, padding };
  static constexpr int64_t kShortestLine = 8;  // the vector loops take this many elements at a time

  // The casts and the packing must outlive the box. `fill_value` is the one element of an unwritten
  // chunk.
  Box(const std::vector<Cast>& casts, const Packing& packing, int64_t itemsize,
      std::vector<Loop> loops, Source source = Source::block,
      const std::byte* fill_value = nullptr);

  // A line: consecutive elements that go to consecutive places, as many as each range holds. Ragged
  // rows and their padding would otherwise need a box for each length.
  Box(const std::vector<Cast>& casts, const Packing& packing, int64_t itemsize, Source source);

  // `size` is that of the range.
  void copy(const std::byte* first, int64_t dst, int64_t scale, int64_t size) const {
    for (const Copy& each : copies_) {
      line_ ? each.run_line(first, dst, scale, size / itemsize_)
            : each.run(fill_value_ ? fill_value_ : first, dst, scale);
    }
  }

  // Whether its source bytes are consecutive, and go unchanged to consecutive bytes of the output.
  bool direct() const { return direct_; }
  // Whether all the bytes of each of its ranges are wanted, however many those are.
  bool stretches() const { return direct_ || line_; }
  // Whether it skips gaps that are too long to read, as between the rows of a narrow crop.
  bool sparse() const { return reads_ > 1 || span_ > kMaxRange; }
  int64_t reads() const { return reads_; }
  // The bytes that those reads cover.
  int64_t touched() const { return touched_; }
  int64_t itemsize() const { return itemsize_; }

  // Ranges that cover the box, placed at zero. They may be sparse, which costs nothing in a
  // mapping. Only the planning thread may call this.
  const std::vector<Range>& ranges() const;
  // Like `ranges`, but cut at every long gap, for system calls. Any thread may call this.
  const std::vector<Range>& dense_ranges() const;

 private:
  friend struct Range;
  std::vector<Range> cut(bool dense) const;

  const std::vector<Cast>& casts_;
  const Packing& packing_;
  const int64_t itemsize_;
  std::vector<Loop> loops_;  // in the source's order, outermost first
  const std::byte* const fill_value_;
  std::vector<Copy> copies_;
  int64_t span_, touched_, reads_ = 1, cost_ = 0;
  bool direct_, line_ = false;
  mutable std::vector<Range> ranges_, dense_ranges_;
  mutable std::once_flag cut_densely_;
  mutable std::list<Box> parts_;  // the boxes of those ranges
};

inline std::byte* Range::target() const { return box->casts_[0].out + dst * box->itemsize_; }

inline int64_t Range::cost() const { return 512 + (box->stretches() ? size : box->cost_); }

// Moves `part` by `src`, `dst` and `scale`, and adds it to the last range or after it.
inline void append(std::vector<Range>& ranges, const Range& part, int64_t src, int64_t dst,
                   int64_t scale, int32_t file, int32_t array) {
  src += part.offset, dst += part.dst;
  Range* last = ranges.empty() ? nullptr : &ranges.back();
  if (last && last->offset + last->size == src && last->array == array && last->box->direct() &&
      part.box->direct() && last->size + part.size <= kMaxRange &&
      (dst - last->dst) * part.box->itemsize() == last->size) {
    last->size += part.size;
  } else {
    ranges.emplace_back(src, part.size, dst, scale + part.scale, part.box, file, array);
  }
}

}  // namespace h5feed
