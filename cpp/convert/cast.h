// A cast says what the copy makes of each stored element, and which buffer receives it.
#pragma once

#include <atomic>
#include <cmath>
#include <string>
#include <vector>

#include "runtime/bytes.h"

namespace h5feed {

// One loop of a copy. Its steps are evenly spaced, or else listed in rising order of the source.
struct Loop {
  struct Step {
    int64_t src, index;
  };

  int64_t count = 1;
  int64_t src = 0;    // the stride in the source, in bytes; with a list, it only orders the loops
  int64_t dst = 0;    // the stride in the output
  int64_t scale = 0;  // the stride in a cast's `offsets` and `scales`
  const Step* list = nullptr;

  // Both count from the first step. A source stride of zero repeats one element.
  int64_t src_at(int64_t i) const { return list && src ? list[i].src - list->src : i * src; }
  int64_t index_at(int64_t i) const { return list ? list[i].index - list->index : i; }

  bool operator==(const Loop& b) const {
    return count == b.count && src == b.src && dst == b.dst && scale == b.scale && list == b.list;
  }
};

// Joins each loop to the one inside it where the two together step evenly.
void merge_loops(std::vector<Loop>& loops);

// A number type, as NumPy's kind and item size. The kind 'B' stands for bfloat16, and 'M' for a
// time or a duration.
struct Type {
  char kind;
  int64_t size;

  bool operator==(const Type& other) const { return kind == other.kind && size == other.size; }
};

// A few outputs of this size, read ahead, overflow the CPU's cache before they are used. They are
// written past the cache, which spares it reading them first.
constexpr int64_t kStreamedOutput = 8 << 20;

// How one array's numbers are packed. Each stands for value * scale + offset, or for NaN if it is
// one of the `missing` ones or lies outside `low` and `high`. `Packing` in layout/decoding.py
// describes the other members.
struct Packing {
  double scale = 1, offset = -0.0;  // unlike zero, this offset keeps the sign of a zero
  std::vector<double> missing{};
  double low = -INFINITY, high = INFINITY;
  std::string stored_limits{};
  bool whole = false;
  // The start and size of each text in an element that ends at its first NUL, whatever follows.
  std::vector<std::pair<int64_t, int64_t>> terminated{};

  bool bounded() const { return low > -INFINITY || high < INFINITY; }
};

struct Cast {
  int64_t member = 0;  // where the value starts within an element, in bytes
  Type from{}, to{};
  bool swapped = false;     // the source has the other byte order
  bool raw = false;         // the bytes are copied as they are
  std::vector<Loop> inner;  // the axes of a member that is itself an array, with strides in bytes

  std::byte* out = nullptr;
  int64_t pitch = 0;   // the bytes from one output element to the next
  int64_t length = 0;  // the number of output elements

  // If it has a size, values are first unpacked in this type, with their array's `Packing`.
  Type unpacked{};

  // If there are any, the result is (value + offset) * scale, computed in their type.
  const std::byte *offsets = nullptr, *scales = nullptr;
  Type scale_type{};
  int64_t scale_count = 0;

  // What padding holds, in the output's type: one value, or one for each scale.
  const std::byte* fill = nullptr;
  int64_t fill_count = 0;

  // Set when a value does not fit the output's type.
  std::atomic<bool>* misfit = nullptr;

  bool streams() const { return length * pitch >= kStreamedOutput; }
};

}  // namespace h5feed
