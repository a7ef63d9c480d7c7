// Memory for batches. Fresh memory costs a page fault for every page, so blocks are reused.
//
// Not thread-safe: the binding calls it with the GIL held, which also makes it safe across fork.
#pragma once

#include <cstddef>
#include <deque>

namespace h5feed {

class Buffers {
 public:
  struct Block {
    void* data;
    size_t size;
  };

  // Keeps at most `most_blocks` free blocks. Beyond two, they hold at most `most_bytes`.
  Buffers(size_t most_blocks, size_t most_bytes)
      : most_blocks_(most_blocks), most_bytes_(most_bytes) {}

  Block take(size_t size);

  // Only for a block that nothing refers to any more.
  void give_back(Block block);

 private:
  const size_t most_blocks_, most_bytes_;
  std::deque<Block> free_;
  size_t free_bytes_ = 0;
};

}  // namespace h5feed
