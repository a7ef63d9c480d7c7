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
constexpr int64_t kWindow = 64 << 10;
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
  Headers(Descriptor& file, Warmth& warmth) : file_(file), warmth_(warmth) {}

  // If the header is not in the window, that moves to the next `size` bytes.
  const std::byte* at(int64_t address, int64_t size) {
    if (address + kHeader > stop_) {
      std::byte* out = window_.reserve(size);
      file_.read_probing(address, size, out, warmth_);
      start_ = address, stop_ = address + size;
    }
    return window_.data() + (address - start_);
  }

 private:
  Descriptor& file_;
  Warmth& warmth_;
  Scratch window_;
  int64_t start_ = 0, stop_ = 0;
};

std::vector<Extent> walk(Descriptor& file, int64_t address, Warmth& warmth) {
  if (address < 0 || address > file.size() - kHeader) bad_heap(address, "lies outside the file");
  Headers headers(file, warmth);
  const std::byte* header = headers.at(address, std::min(kFirstWindow, file.size() - address));
  if (std::memcmp(header, "GCOL\1", 5) != 0) bad_heap(address, "has no valid signature");
  const uint64_t declared = little_endian(header + 8, 8);
  if (declared > uint64_t(file.size() - address))
    bad_heap(address, "runs past the end of the file");

  std::vector<Extent> directory;
  const int64_t end = address + int64_t(declared);
  int64_t window = kWindow;
  for (int64_t at = address + kHeader, count = 0; end - at >= kHeader; ++count) {
    header = headers.at(at, std::min(window, end - at));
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

}  // namespace

HeapObject HeapObject::parse(const std::byte* element) {
  const auto address = int64_t(std::min<uint64_t>(little_endian(element + 4, 8), kMaxSize / 2));
  // A value that is empty, or was never written, has no address.
  return {address ? int64_t(little_endian(element, 4)) : 0, address,
          int64_t(little_endian(element + 12, 4))};
}

bool is_known(const Files& files, int64_t file, const HeapObject& object) {
  return ChunkCache::instance().contains({files.id(), file, object.address, 0});
}

void prefetch(Files& files, int64_t file, const HeapObject& object) {
  if (is_known(files, file, object)) return;
  files.acquire(file)->prefetch(object.address, kFirstWindow);
}

void locate(Files& files, int64_t number, HeapObject& object, int64_t size, Warmth& warmth) {
  const ChunkKey key{files.id(), number, object.address, 0};
  const auto directory = ChunkCache::instance().get(key, [&](Scratch& out) {
    const auto file = files.acquire(number);
    std::vector<Extent> found;
    try {
      found = walk(*file, object.address, warmth);
    } catch (const ReadError&) {
      file->check();  // a changed file is not a damaged one
      throw;
    }
    file->check();
    const size_t bytes = found.size() * sizeof(Extent);
    std::copy_n(reinterpret_cast<std::byte*>(found.data()), bytes, out.reserve(int64_t(bytes)));
  });
  Extent extent;
  if (uint64_t(object.number) < uint64_t(directory->capacity()) / sizeof extent) {
    std::memcpy(&extent, directory->data() + size_t(object.number) * sizeof extent, sizeof extent);
  }
  if (extent.size < 0 || extent.size != size) {
    bad_heap(object.address, "has no object " + std::to_string(object.number) + " of " +
                                 std::to_string(size) + " bytes");
  }
  object.address = extent.address;
}

}  // namespace h5feed
