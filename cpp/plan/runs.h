// Finds where ragged and sparse rows lie. Each is a run of elements in a flat array.
#pragma once

#include "plan/plan.h"

namespace h5feed {

struct Runs {
  Numbers starts, lengths;
};

// It adds to the round after the one in which the runs were found.
using WithRuns = std::function<void(Plan& next, const Runs& runs)>;

// The runs are in each array's first source or, for variable-length values of `unit` bytes, among
// the bytes that the values lie in. Throws `invalid` if the offsets make no sense.
void find_runs(Plan& plan, const Table& table, const PerSample& arrays, const PerSample& rows,
               int64_t count, int64_t unit, bool direct, WithRuns then);

// The same for variable-length values whose elements have been read.
void find_values(Plan& plan, const Table& table, const PerSample& arrays, const std::byte* elements,
                 int64_t count, int64_t unit, bool direct, WithRuns then);

// Reads a run from each of `count` flat arrays, as numbers of `type`, end to end. The buffer must
// be kept until the round has ended.
Buffer read_runs(Plan& plan, const Table& table, const PerSample& arrays, const PerSample& starts,
                 const PerSample& lengths, int64_t count, Type type, bool direct = false);

}  // namespace h5feed
