// One cast over some loops, arranged so that the innermost loop runs along the output.
#pragma once

#include "convert/kernels.h"

namespace h5feed {

class Copy {
 public:
  // The loops' output strides count elements. With `padding`, it writes the cast's fill values.
  Copy(const Cast& cast, const Packing& packing, std::vector<Loop> loops, bool padding);

  // `from` is the first source element, `dst` its place in the output, and `scale` its scale's.
  // This owns no memory and cannot throw, so it may run under a guard (see store/guard.h).
  void run(const std::byte* from, int64_t dst, int64_t scale) const {
    walk(0, padding_ ? nullptr : from + cast_.member, cast_.out + dst * cast_.pitch, scale);
  }

  // For a copy of one long, packed loop: runs `count` steps of it, however many it was made with.
  void run_line(const std::byte* from, int64_t dst, int64_t scale, int64_t count) const;

 private:
  void arrange();
  void walk(size_t level, const std::byte* from, std::byte* to, int64_t scale) const;
  void copy_lines(const std::byte* from, std::byte* to, int64_t scale, const Loop& line,
                  int64_t group) const;
  void end_texts(std::byte* to, const Loop& line, int64_t group) const;
  // Returns whether any value does not fit.
  bool convert_line(const std::byte* from, std::byte* to, int64_t scale, int64_t length) const;

  const Cast& cast_;
  const Packing& packing_;
  const bool padding_, raw_;
  // From the outside in: `outer_`, `rows_`, `line_`, and then `group_` packed values.
  std::vector<Loop> outer_;
  Loop rows_, line_;
  int64_t group_ = 1;
  Loop start_{};  // how far turning loops round has moved the first element

  Fused fused_ = nullptr;
  // Without a fused loop, a line passes through those of these that are set, a block at a time.
  Move gather_ = nullptr, scatter_ = nullptr;
  Convert swap_ = nullptr, convert_ = nullptr, to_scale_type_ = nullptr, narrow_ = nullptr;
  Mask mask_ = nullptr;
  Unpack unpack_ = nullptr;
  bool needs_whole_ = false;
  Affine affine_ = nullptr;
};

}  // namespace h5feed
