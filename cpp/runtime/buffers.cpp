#include "runtime/buffers.h"

#include <sys/mman.h>

#include <deque>
#include <new>
#include <vector>

#include "runtime/fork.h"

namespace h5feed {
namespace {

// The C library reuses smaller blocks well enough, and maps larger ones afresh every time.
constexpr size_t kLeastPooled = 64 << 10, kMostPooled = 1 << 30;
// So many free blocks are kept. Beyond two, they hold at most so many bytes.
constexpr size_t kMostBlocks = 32, kMostBytes = 128 << 20;
constexpr std::align_val_t kAlignment{64};

struct Block {
  void* data;
  size_t size;
};

// The fork lock guards these two.
auto& free_blocks = *new std::deque<Block>;
size_t free_bytes = 0;

Block take_block(size_t size) {
  {
    const std::lock_guard<std::mutex> lock(fork_lock());
    // Newest first: it is the likeliest to be in the CPU's cache.
    for (auto block = free_blocks.rbegin(); block != free_blocks.rend(); ++block) {
      if (block->size < size || block->size - size > size / 4) continue;
      const Block found = *block;
      free_blocks.erase(std::next(block).base());
      free_bytes -= found.size;
      return found;
    }
  }
  // Mapped directly, so that a released block goes back to the system and fragments no heap.
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (size >= size_t{2} << 20) madvise(data, size, MADV_HUGEPAGE);
#endif
  return {data, size};
}

void give_back(Block block) {
  if (block.size > kMostPooled) return void(munmap(block.data, block.size));
  std::vector<Block> surplus;
  {
    const std::lock_guard<std::mutex> lock(fork_lock());
    free_blocks.push_back(block);
    free_bytes += block.size;
    while (free_blocks.size() > kMostBlocks ||
           (free_blocks.size() > 2 && free_bytes > kMostBytes)) {
      free_bytes -= surplus.emplace_back(free_blocks.front()).size;
      free_blocks.pop_front();
    }
  }
  for (const Block& each : surplus) munmap(each.data, each.size);
}

}  // namespace

Buffer take_buffer(int64_t size) {
  if (size_t(size) < kLeastPooled) {
    return {static_cast<std::byte*>(operator new(size_t(size), kAlignment)),
            [](std::byte* data) { operator delete(data, kAlignment); }};
  }
  const Block block = take_block(size_t(size));
  return {static_cast<std::byte*>(block.data), [block](std::byte*) { give_back(block); }};
}

Buffer map_shared(int descriptor, int64_t size) {
  void* data = mmap(nullptr, size_t(size), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(data), [size](std::byte* all) { munmap(all, size_t(size)); }};
}

}  // namespace h5feed
