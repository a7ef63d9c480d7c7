// A read is a selection for each sample, on its way from the arrays of one table into buffers.
#pragma once

#include "plan/layout.h"
#include "plan/selection.h"
#include "runtime/buffers.h"

namespace h5feed {

// Which columns of a sparse matrix to read, and in which order.
struct ColumnChoice {
  // Takes the stored column for each place, with none twice. A place with -1 stays zero.
  explicit ColumnChoice(View<int64_t> chosen);

  std::vector<int32_t> places;  // for each stored column, or -1; the last is for all further ones
  int64_t count;
};

// Unless its axes have pitches, each sample is written in C order over the selection's axes,
// followed by the array axes that the selection leaves out.
struct Read {
  static constexpr int64_t kOwn = -1;

  const Table* table = nullptr;
  int64_t count = 0;
  PerSample arrays;
  int64_t itemsize = 0;
  std::vector<AxisSelection> selection;
  std::vector<Cast> casts;  // none if its elements are Python objects
  PerSample places{-1};     // where each sample starts in the outputs; -1 puts them end to end
  PerSample scale_start;
  const ColumnChoice* columns = nullptr;
  // It tells Python which buffers the read is for. The core's own reads have one cast, into `own`.
  int64_t label = kOwn;
  Buffer own;
  int64_t output = 0;
  bool direct = false;  // as in `Access`

  // The same read for some of the samples, which keep their places.
  Read take(const Numbers& samples) const {
    Read some{table,
              int64_t(samples.size()),
              arrays.take(samples),
              itemsize,
              {},
              casts,
              places.take(samples),
              scale_start.take(samples),
              columns,
              label,
              own,
              output,
              direct};
    for (const AxisSelection& axis : selection) some.selection.push_back(axis.take(samples));
    if (places.is(-1)) {
      const int64_t size = casts.at(0).length / count;
      some.places = PerSample::of(some.count, [&](int64_t i) { return samples[size_t(i)] * size; });
    }
    return some;
  }
};

}  // namespace h5feed
