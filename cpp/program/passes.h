// Takes one sample that is in memory through the transforms that a read cannot do. It does so while
// the sample is in the CPU's cache, and writes to the batch only once.
#pragma once

#include "program/steps.h"

namespace h5feed {

// Its first step may resample. All the others, and the cast, are then done by a single copy.
struct Pass {
  Type type;  // of the sample that it gets
  std::vector<Step> steps;
  Cast cast;  // without an `out`
};

// Where a sample goes in a buffer. All but `data` count elements.
struct Destination {
  std::byte* data;
  int64_t length, place;
  Numbers pitches{};  // for each axis; empty for C order
};

class SamplePasses {
 public:
  // Plans them for the sample in this slot of the draws. Throws `ShapeError`.
  SamplePasses(const std::vector<Pass>& passes, Numbers shape, const Draws& draws, int64_t slot);

  // Of the result.
  const Numbers& shape() const { return shape_; }
  // Roughly the time that `run` takes, in bytes copied.
  int64_t cost() const { return cost_; }
  // Call it once. `from` must be aligned for its type.
  void run(const std::byte* from, const Destination& to, std::atomic<bool>& misfit);

 private:
  struct Planned {
    const Pass& pass;
    Numbers given, resampled;  // the sample's shapes
    Read read{};
    int64_t size = 0;  // the elements that the copy yields
    bool resamples = false, copies = false;
  };

  void resample(const Planned& planned, const std::byte* from, std::byte* to) const;
  static void copy(Planned& planned, const std::byte* from, const Destination& to,
                   std::atomic<bool>& misfit);

  const Draws draws_;
  const int64_t slot_;
  Numbers shape_;
  std::vector<Planned> planned_;
  int64_t cost_ = 0;
};

}  // namespace h5feed
