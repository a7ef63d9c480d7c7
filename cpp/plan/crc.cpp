#include "plan/crc.h"

#include <algorithm>

#include "codecs/decoders.h"

namespace h5feed {
namespace {

// A block stays in the CPU's cache, unless requests wait so long that their number matters more.
constexpr int64_t kBlock = 256 << 10, kSlowBlock = 8 << 20;

// A member on its way through its blocks.
struct Member {
  Site site;
  int64_t offset, left;
  uint32_t crc;  // so far, from that of its header on

  Member(const Table& table, int64_t number) : site{table.array(number)[kFile], number, table.id} {
    const int64_t* array = table.array(number);
    offset = array[kOffset], left = block_size(table.encoding(array), array + kShape);
    crc = uint32_t(uint64_t(array[kChunkCount]) >> 32);
  }

  void finish(const Table& table) const {
    if (crc != uint32_t(table.array(site.array)[kChunkCount])) {
      ReadError error(Fault::damaged, "its CRC-32 does not match");
      error.site = site;
      throw error;
    }
    table.crc_checked[size_t(site.array)].store(true, std::memory_order_relaxed);
  }
};

// The next block of each member.
struct WantedBlocks final : Wanted {
  std::vector<Request> requests(size_t nth, OpenFile&, bool) override {
    const Member& member = members[nth];
    return {{member.offset, std::min(member.left, block), member.site, nullptr, &member}};
  }

  void arrived(const Request& request, const std::byte* bytes, OpenFile&) override {
    Member& member = members[size_t(static_cast<const Member*>(request.first) - members.data())];
    member.crc = crc32_of({const_cast<std::byte*>(bytes), request.size}, member.crc);
    member.offset += request.size, member.left -= request.size;
  }

  std::vector<Member> members;
  int64_t block = kBlock;
};

}  // namespace

void check_crc(const Table& table, Site site, Bytes whole) {
  Member member(table, site.array);
  member.crc = crc32_of(whole, member.crc);
  member.finish(table);
}

void check_crcs(const Table& table, View<int32_t> arrays, bool direct) {
  const Access access = table.access(direct);
  WantedBlocks wanted;
  std::vector<Member>& members = wanted.members;
  if (access.waits()) wanted.block = kSlowBlock;
  for (int64_t i = 0; i < arrays.size; ++i) {
    // Another batch may have read it in the meantime.
    if (table.awaits_crc(arrays[i])) members.emplace_back(table, arrays[i]);
  }
  while (!members.empty()) {
    std::vector<Site> sites;
    for (const Member& member : members) sites.push_back(member.site);
    read_all(access, sites, wanted);
    const auto ended = std::partition(members.begin(), members.end(),
                                      [](const Member& each) { return each.left > 0; });
    std::for_each(ended, members.end(), [&](const Member& each) { each.finish(table); });
    members.erase(ended, members.end());
  }
}

}  // namespace h5feed
