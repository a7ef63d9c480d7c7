#include "plan/crc.h"

#include <algorithm>

#include "codecs/decoders.h"
#include "store/ranges.h"

namespace h5feed {
namespace {

// A block stays in the CPU's cache, unless requests are so slow that their number matters more.
constexpr int64_t kBlock = 256 << 10, kSlowBlock = 4 << 20;

}  // namespace

void check_crc(const Table& table, Site site, Bytes whole) {
  const int64_t* array = table.array(site.array);
  const int64_t size = block_size(table.encoding(array), array + kShape);
  const auto both = uint64_t(array[kChunkCount]);
  auto crc = uint32_t(both >> 32);
  if (whole.data) {
    crc = crc32_of(whole, crc);
  } else {
    const int64_t step = std::min(size, table.files->slow(table.warmth) ? kSlowBlock : kBlock);
    const std::unique_ptr<std::byte[]> memory(new std::byte[size_t(step)]);
    for (int64_t done = 0; done < size; done += step) {
      const Bytes block{memory.get(), std::min(step, size - done)};
      read_one(*table.files, site, array[kOffset] + done, block);
      crc = crc32_of(block, crc);
    }
  }
  if (crc != uint32_t(both)) {
    ReadError error(Fault::damaged, "its CRC-32 does not match");
    error.site = site;
    throw error;
  }
  table.crc_checked[size_t(site.array)].store(true, std::memory_order_relaxed);
}

}  // namespace h5feed
