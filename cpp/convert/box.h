// A box says which bytes of one block (an array or a chunk) go where in the output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace h5feed {

// One loop of a copy. Byte offsets are evenly spaced, or else listed. Source offsets start at
// zero and never go down.
struct Loop {
  int64_t count = 1;
  int64_t src_step = 0;  // where offsets are listed, this only orders the loops
  int64_t dst_step = 0;
  const int64_t* src_list = nullptr;
  const int64_t* dst_list = nullptr;

  int64_t src(int64_t i) const { return src_list ? src_list[i] : i * src_step; }
  int64_t dst(int64_t i) const { return dst_list ? dst_list[i] : i * dst_step; }
};

// Nested loops, outermost first, around a copy of `run` bytes.
struct Box {
  int64_t src = 0;
  int64_t dst = 0;
  int64_t run = 0;
  std::vector<Loop> loops;

  // Puts the loops in source order, and folds those that are contiguous on both sides into `run`.
  void simplify();

  int64_t bytes() const;

  // Copies the box out of its block.
  void copy(const std::byte* block, std::byte* out) const;

  // Copies steps [first, first + count) of loop `level`, with all the loops inside it. `from` and
  // `to` are where step `first` begins.
  void copy_steps(size_t level, int64_t first, int64_t count, const std::byte* from,
                  std::byte* to) const;

  // Writes `element` wherever `copy` would write.
  void fill(const std::string& element, std::byte* out) const;
};

}  // namespace h5feed
