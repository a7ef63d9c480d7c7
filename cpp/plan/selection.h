// A selection is a product of factors. This splits one into a box for each chunk that it touches.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "convert/box.h"
#include "plan/table.h"

namespace h5feed {

// One axis of the output: evenly spaced positions on one axis of the array, or a list of points
// on one or more.
struct Factor {
  std::vector<int64_t> axes;
  int64_t count = 0;
  int64_t start = 0;
  int64_t step = 1;
  const int64_t* points = nullptr;  // `count` rows, with a column for each axis
  const int64_t* places = nullptr;  // each point's byte offset in the output, if not packed
};

using Selection = std::vector<Factor>;

// Owns the offset lists that boxes point to.
using Lists = std::deque<std::vector<int64_t>>;

// Appends a factor for each axis, from `first_axis` on, that the selection leaves out. Throws
// unless every position is in bounds. Returns the size of the output in bytes.
int64_t complete(Selection& selection, const Form& form, const int64_t* shape, int64_t first_axis);

// Calls `visit` with the number and the box of each chunk that a complete selection touches.
// Axes that it leaves out are taken at position 0.
void for_each_chunk(const Selection& selection, const Form& form, const int64_t* shape,
                    Lists& lists, const std::function<void(int64_t, Box&&)>& visit);

}  // namespace h5feed
