// Adds up what a mean, a standard deviation and a range are worked out from. NaN is skipped.
#pragma once

#include "convert/cast.h"

namespace h5feed {

// The sums are of each value less `shift`, which is one of the values. That keeps them accurate
// where the mean is large and the spread is small.
struct Moments {
  double count, shift, sum, squares, least, most;
};

// `values` has the shape (outer, kept, inner), and `out` gets one result for each kept position.
void find_moments(const std::byte* values, Type type, int64_t outer, int64_t kept, int64_t inner,
                  Moments* out);

}  // namespace h5feed
