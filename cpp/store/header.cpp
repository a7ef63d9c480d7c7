#include "store/header.h"

#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "codecs/lookup3.h"

namespace h5feed {
namespace {

constexpr size_t kFirstRead = 512;
constexpr size_t kMostBytes = 256 << 10;  // in all the reads for one header
constexpr uint64_t kNoAddress = UINT64_MAX;

enum Message : uint64_t {
  kFreeSpace = 0x00,
  kDataspace = 0x01,
  kLayout = 0x08,
  kAttribute = 0x0C,
  kOldTime = 0x0E,
  kContinuation = 0x10,
  kTime = 0x12,
  kAttributeInfo = 0x15,
};

// Reading past the end of a view throws the same error, and has the same result.
void expect(bool condition) {
  if (!condition) throw std::out_of_range("HDF5 has to be asked");
}

uint64_t number(std::string_view bytes, size_t at, size_t width) {
  uint64_t value = 0;
  while (width-- > 0) value = value << 8 | uint8_t(bytes.at(at + width));
  return value;
}

// The first `size` bytes, once the checksum that follows them has been found right.
std::string_view checked(std::string_view bytes, std::string_view signature, size_t size) {
  expect(size < bytes.size() && bytes.substr(0, signature.size()) == signature &&
         number(bytes, size, 4) == lookup3(bytes.substr(0, size)));
  return bytes.substr(0, size);
}

class Header {
 public:
  Header(int descriptor, int64_t base, View<int64_t> names)
      : descriptor_(descriptor), base_(base), names_(names) {}

  PlainHeader parse(uint64_t address) {
    std::string first = read(address, kFirstRead);
    size_t start = 16, size = number(first, 8, 4);
    modern_ = first[0] != 1;
    if (modern_) {
      // The flags say whether times and limits come first, and how wide the size is.
      const uint64_t flags = number(first, 5, 1), width = 1u << (flags & 3);
      start = 6 + (flags & 0x20 ? 16 : 0) + (flags & 0x10 ? 4 : 0) + width;
      size = number(first, start - width, width);
      prefix_ = flags & 0x04 ? 6 : 4;
    }
    expect(size < kMostBytes);
    if (start + size + 4 > first.size()) first = read(address, start + size + 4);
    expect(start + size <= first.size());
    add(modern_ ? checked(first, "OHDR\2", start + size).substr(start)
                : std::string_view(first).substr(start, size));
    for (size_t i = 0; i < continuations_.size(); ++i) {
      const std::string chunk = read(continuations_[i].first, continuations_[i].second);
      expect(chunk.size() == continuations_[i].second);
      add(modern_ ? checked(chunk, "OCHK", chunk.size() - 4).substr(4) : chunk);
    }
    return std::move(result_);
  }

 private:
  // It is shorter than `size` at the end of the file.
  std::string read(uint64_t address, size_t size) {
    expect(size < kMostBytes && (total_ += size + 16) < kMostBytes && address < uint64_t{1} << 62);
    std::string bytes(size, 0);
    const ssize_t got = pread(descriptor_, bytes.data(), size, off_t(base_ + int64_t(address)));
    expect(got > 0);
    bytes.resize(size_t(got));
    return bytes;
  }

  void add(std::string_view messages) {
    while (messages.size() >= prefix_) {
      const size_t width = modern_ ? 1 : 2, size = number(messages, width, 2);
      const uint64_t type = number(messages, 0, width);
      const bool shared = number(messages, width + 2, 1) & 0x02;
      const std::string_view body = messages.substr(prefix_, size);
      expect(body.size() == size);
      if (type == kContinuation) {
        continuations_.emplace_back(number(body, 0, 8), number(body, 8, 8));
      } else if (type == kAttribute) {
        const uint64_t version = number(body, 0, 1);
        expect(!shared && version >= 1 && version <= 3);
        const std::string_view name = body.substr(version == 3 ? 9 : 8);
        expect_other_name(lookup3(name.substr(0, name.find('\0'))));
      } else if (type == kAttributeInfo) {
        const size_t at = number(body, 1, 1) & 1 ? 4 : 2;
        if (number(body, at, 8) != kNoAddress) check_name_index(number(body, at + 8, 8));
      } else if (type != kFreeSpace && type != kTime && type != kOldTime) {
        result_.rest.append(messages.substr(0, width + 3))
            .append(shared ? body : take_numbers(type, body));
      }
      messages.remove_prefix(prefix_ + size);
    }
  }

  // Returns what is left of a message once the shape, or the place of the data, is taken from it.
  std::string_view take_numbers(uint64_t type, std::string_view body) {
    if (type == kLayout && number(body, 0, 1) >= 3 && number(body, 1, 1) == 1) {
      result_.address = number(body, 2, 8), result_.size = number(body, 10, 8);
      return body.substr(0, 2);
    }
    if (type != kDataspace) return body;
    const size_t start = number(body, 0, 1) == 1 ? 8 : 4, rank = number(body, 1, 1);
    const bool has_limits = number(body, 2, 1) & 1;
    for (size_t i = 0; i < rank; ++i) {
      result_.shape.push_back(number(body, start + 8 * i, 8));
      if (has_limits && number(body, start + 8 * (rank + i), 8) != result_.shape.back())
        return body;
    }
    return body.substr(0, start);
  }

  void expect_other_name(uint64_t hash) const {
    expect(std::count(names_.data, names_.data + names_.size, int64_t(hash)) == 0);
  }

  // Many attributes are stored apart from the header, with a B-tree of the hashes of their names.
  void check_name_index(uint64_t address) {
    const std::string bytes = read(address, 38);
    const std::string_view tree = checked(bytes, "BTHD", 34);
    // With nodes of this size, the count of a leaf's records takes one byte.
    expect(number(tree, 5, 1) == 8 && number(tree, 6, 4) == 512 && number(tree, 12, 2) <= 1);
    check_node(number(tree, 16, 8), number(tree, 24, 2), number(tree, 12, 2) == 0);
  }

  void check_node(uint64_t address, size_t count, bool leaf) {
    constexpr size_t kRecord = 17, kChild = 9;
    const size_t children = 6 + count * kRecord, end = children + (leaf ? 0 : (count + 1) * kChild);
    const std::string bytes = read(address, end + 4);
    const std::string_view node = checked(bytes, leaf ? "BTLF" : "BTIN", end);
    for (size_t at = 6; at < children; at += kRecord) expect_other_name(number(node, at + 13, 4));
    for (size_t at = children; at < end; at += kChild) {
      check_node(number(node, at, 8), number(node, at + 8, 1), true);
    }
  }

  const int descriptor_;
  const int64_t base_;
  const View<int64_t> names_;
  bool modern_ = false;  // whether it has version 2
  size_t prefix_ = 8, total_ = 0;
  std::vector<std::pair<uint64_t, size_t>> continuations_;
  PlainHeader result_;
};

}  // namespace

std::optional<PlainHeader> plain_header(int descriptor, int64_t base, uint64_t address,
                                        View<int64_t> names) {
  try {
    return Header(descriptor, base, names).parse(address);
  } catch (const std::out_of_range&) {
    return std::nullopt;
  }
}

}  // namespace h5feed
