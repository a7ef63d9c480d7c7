#include "store/heap.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"
#include "store/chunk_cache.h"

namespace h5feed {
namespace {

// A collection starts with "GCOL", a version and its size. Each object starts with its number in
// two bytes, and its size. Both headers have this length, and both sizes are in their second half.
constexpr int64_t kHeader = 16;
constexpr int64_t kFirstWindow = 4 << 10;  // no collection is smaller
constexpr int64_t kWindow = 64 << 10, kRemoteWindow = 4 << 20;
constexpr int64_t kLargeObject = 8 << 10;  // past these, only the next header is worth reading

// A directory has one of these for each number up to the highest.
struct Extent {
  int64_t address = 0, size = -1;
};

[[noreturn]] void bad_heap(int64_t address, const std::string& why) {
  throw ReadError(Fault::damaged, "the heap of variable-length values at byte " +
                                      std::to_string(address) + " " + why);
}

uint64_t little_endian(const std::byte* bytes, int width) {
  uint64_t value = 0;
  while (width-- > 0) value = value << 8 | uint8_t(bytes[width]);
  return value;
}

// Reads the headers of a collection from front to back, through a window.
class Headers {
 public:
  // `first` may have the bytes at an address already.
  Headers(OpenFile& file, Warmth& warmth, int64_t address, View<std::byte> first)
      : file_(file),
        warmth_(warmth),
        bytes_(first.data),
        start_(address),
        stop_(address + first.size) {}

  // If the header is not in the window, that moves to the next `size` bytes.
  const std::byte* at(int64_t address, int64_t size) {
    if (address + kHeader > stop_) {
      std::byte* out = window_.reserve(size);
      read_probing(file_, address, {out, size}, warmth_);
      bytes_ = out, start_ = address, stop_ = address + size;
    }
    return bytes_ + (address - start_);
  }

 private:
  OpenFile& file_;
  Warmth& warmth_;
  Scratch window_;
  const std::byte* bytes_;
  int64_t start_, stop_;
};

int64_t first_window(const OpenFile& file, int64_t address) {
  if (address < 0 || address > file.size() - kHeader) bad_heap(address, "lies outside the file");
  return std::min(kFirstWindow, file.size() - address);
}

std::vector<Extent> walk(OpenFile& file, int64_t address, Warmth& warmth, View<std::byte> first) {
  const int64_t size_of_first = first_window(file, address);
  Headers headers(file, warmth, address, first);
  const std::byte* header = headers.at(address, size_of_first);
  if (std::memcmp(header, "GCOL\1", 5) != 0) bad_heap(address, "has no valid signature");
  const uint64_t declared = little_endian(header + 8, 8);
  if (declared > uint64_t(file.size() - address))
    bad_heap(address, "runs past the end of the file");

  std::vector<Extent> directory;
  const int64_t end = address + int64_t(declared);
  int64_t window = kWindow;
  for (int64_t at = address + kHeader, count = 0; end - at >= kHeader; ++count) {
    header = headers.at(at, std::min(file.is_remote() ? kRemoteWindow : window, end - at));
    const size_t number = little_endian(header, 2);
    const uint64_t size = little_endian(header + 8, 8);
    if (number == 0) break;  // the free space, which comes last
    if (size > uint64_t(end - at - kHeader) || count > UINT16_MAX) {
      bad_heap(address, "has an object that does not fit in it");
    }
    directory.resize(std::max(directory.size(), number + 1));
    directory[number] = {at + kHeader, int64_t(size)};
    at += kHeader + (int64_t(size) + 7) / 8 * 8;
    window = size > kLargeObject ? kHeader : kWindow;
  }
  return directory;
}

ChunkCache::Chunk directory_of(const Access& access, int64_t number, int64_t address,
                               View<std::byte> first = {}) {
  return ChunkCache::instance().get({access.store.id(), number, address, 0}, [&](Scratch& out) {
    const auto file = access.store.acquire(number);
    std::vector<Extent> found;
    try {
      found = walk(*file, address, access.warmth, first);
    } catch (const ReadError&) {
      file->check();  // a changed file is not a damaged one
      throw;
    }
    file->check();
    const size_t bytes = found.size() * sizeof(Extent);
    std::copy_n(reinterpret_cast<std::byte*>(found.data()), bytes, out.reserve(int64_t(bytes)));
  });
}

void locate(const Scratch& directory, HeapObject& object, int64_t unit) {
  const int64_t size = times(object.length, unit);
  Extent extent;
  if (uint64_t(object.number) < uint64_t(directory.capacity()) / sizeof extent) {
    std::memcpy(&extent, directory.data() + size_t(object.number) * sizeof extent, sizeof extent);
  }
  if (extent.size < 0 || extent.size != size) {
    bad_heap(object.address, "has no object " + std::to_string(object.number) + " of " +
                                 std::to_string(size) + " bytes");
  }
  object.address = extent.address;
}

using Object = std::pair<HeapObject*, Site>;

// The collections of some objects, which are sorted by file and by collection.
struct WantedCollections final : Wanted {
  WantedCollections(const Access& its_access, int64_t its_unit)
      : access(its_access), unit(its_unit) {}

  std::vector<Request> requests(size_t nth, OpenFile& file, bool) override {
    std::vector<Request> found;
    for (const Object* each = borders[nth]; each < borders[nth + 1]; ++each) {
      const int64_t address = each->first->address;
      if (!found.empty() && found.back().offset == address) {
        ++found.back().ranges;
        continue;
      }
      const int64_t size = naming(each->second, [&] { return first_window(file, address); });
      found.push_back({address, size, each->second, nullptr, each});
    }
    return found;
  }

  void arrived(const Request& request, const std::byte* bytes, OpenFile&) override {
    const auto directory =
        directory_of(access, request.site.file, request.offset, {bytes, request.size});
    const auto* const first = static_cast<const Object*>(request.first);
    for (const Object* each = first; each < first + request.ranges; ++each) {
      naming(each->second, [&] { locate(*directory, *each->first, unit); });
    }
  }

  const Access& access;
  const int64_t unit;
  std::vector<const Object*> borders;
};

}  // namespace

HeapObject HeapObject::parse(const std::byte* element) {
  const auto address = int64_t(std::min<uint64_t>(little_endian(element + 4, 8), kMaxSize / 2));
  // A value that is empty, or was never written, has no address.
  return {address ? int64_t(little_endian(element, 4)) : 0, address,
          int64_t(little_endian(element + 12, 4))};
}

void locate_all(const Access& access, std::vector<Object> objects, int64_t unit) {
  const auto locate_if_known = [&](const Object& object) {
    const ChunkKey key{access.store.id(), object.second.file, object.first->address, 0};
    const ChunkCache::Chunk directory = ChunkCache::instance().find(key);
    if (directory) naming(object.second, [&] { locate(*directory, *object.first, unit); });
    return bool(directory);
  };
  objects.erase(std::remove_if(objects.begin(), objects.end(), locate_if_known), objects.end());
  std::sort(objects.begin(), objects.end(), [](const Object& a, const Object& b) {
    return std::tie(a.second.file, a.first->address) < std::tie(b.second.file, b.first->address);
  });
  WantedCollections wanted(access, unit);
  std::vector<Site> sites;
  for (const Object& each : objects) {
    if (!sites.empty() && sites.back().file == each.second.file) continue;
    sites.push_back(each.second), wanted.borders.push_back(&each);
  }
  wanted.borders.push_back(objects.data() + objects.size());
  read_all(access, sites, wanted);
}

}  // namespace h5feed
