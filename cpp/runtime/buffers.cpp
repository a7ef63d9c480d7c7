#include "runtime/buffers.h"

#include <sys/mman.h>

#include <new>

namespace h5feed {

Buffers::Block Buffers::take(size_t size) {
  // Newest first: it is the likeliest to be in the CPU's cache.
  for (auto block = free_.rbegin(); block != free_.rend(); ++block) {
    if (block->size < size || block->size - size > size / 4) continue;
    const Block found = *block;
    free_.erase(std::next(block).base());
    free_bytes_ -= found.size;
    return found;
  }
  // Mapped directly, so that a released block goes back to the system and fragments no heap.
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (size >= size_t{2} << 20) madvise(data, size, MADV_HUGEPAGE);
#endif
  return {data, size};
}

void Buffers::give_back(Block block) {
  free_.push_back(block);
  free_bytes_ += block.size;
  while (free_.size() > most_blocks_ || (free_.size() > 2 && free_bytes_ > most_bytes_)) {
    free_bytes_ -= free_.front().size;
    munmap(free_.front().data, free_.front().size);
    free_.pop_front();
  }
}

}  // namespace h5feed
