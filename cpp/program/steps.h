// Applies compiled transforms to selections. Crops, flips, padding and permuting only change their
// numbers. src/h5feed/transforms/steps.py describes each step.
#pragma once

#include <stdexcept>

#include "plan/read.h"
#include "runtime/error.h"

namespace h5feed {

struct Step {
  enum class Kind { crop, flip, permute, scale, agree, box, turn, insert, resize, warp };
  enum class Place { start, center, random };
  static constexpr int64_t kLongest = -1;

  Kind kind;
  int64_t transform = 0;  // its number in the field's list, for errors
  Numbers axes{};
  int64_t column = -1;  // of its first draw
  int64_t size = 0, padding = 0;
  Place place = Place::start;
  double probability = 0;
  Numbers shape{};
  int64_t unit = 1;
  std::vector<double> ranges{};
  bool linear = false;
  double fill = 0;

  bool resamples() const { return kind == Kind::resize || kind == Kind::warp; }
};

// A row for each sample of a batch. `lengths` notes the length of the axis that each was used on.
struct Draws {
  const double* values = nullptr;
  int64_t* lengths = nullptr;
  int64_t width = 0;

  double at(int64_t slot, int64_t column) const {
    require(column >= 0 && column < width, "a step has no draw");
    return values[slot * width + column];
  }
};

// A sample has a shape that a step cannot take. Python asks the transform why.
struct ShapeError : std::runtime_error {
  ShapeError(int64_t its_transform, int64_t its_slot, Numbers its_shape)
      : std::runtime_error("a transform does not suit a sample"),
        transform(its_transform),
        slot(its_slot),
        shape(std::move(its_shape)) {}

  int64_t transform, slot;
  Numbers shape;
  int64_t field = -1;  // filled in on the way up
};

// If scales vary only along a short last axis, as for channels-last images, this repeats them so
// that they cover a whole line. The copy can then vectorise along that line. `kept` gets the
// memory.
void repeat_scales(Read& read, std::list<std::vector<std::byte>>& kept);

// The selections of some samples, on their way through their steps.
class Transforming {
 public:
  // The first `hidden` axes are not among the sample's. `slots` are the samples' places in the
  // batch.
  Transforming(std::vector<AxisSelection> selection, size_t hidden, const Numbers& slots);

  void apply(const Step& step, const Draws& draws, int64_t longest);
  // The longest length on one of the sample's axes.
  int64_t longest(int64_t axis) { return at(axis).selection.length.largest(); }

  // Call it once, after the last step. `origins` gets each axis's place in the first selection, or
  // -1 if broadcasting added it.
  std::vector<AxisSelection> finish(Numbers& origins, PerSample& scale_start);

 private:
  // For a list of points, the start and the step count within that list until the end.
  struct Axis {
    AxisSelection selection;
    PerSample points_start;
    int64_t origin;
  };

  Axis& at(int64_t axis) { return axes_.at(hidden_ + size_t(axis)); }
  int64_t count() const { return int64_t(slots_.size()); }
  [[noreturn]] void refuse(const Step& step, int64_t sample) const;
  void move(AxisSelection& axis, const PerSample& steps);
  void crop(const Step& step, const Draws& draws, int64_t size);
  void flip(const Step& step, const Draws& draws);
  void narrow(AxisSelection& axis, const PerSample& offset, const PerSample& size);
  void reverse(AxisSelection& axis, const PerSample& chosen);
  void box(const Step& step, const Draws& draws);
  void turn(const Step& step, const Draws& draws);
  void insert(int64_t axis);
  void permute(const Step& step);
  void scale(const Step& step);
  void agree(const Step& step, const Draws& draws);
  void pick_points(Axis& axis) const;

  std::vector<Axis> axes_;
  size_t hidden_;
  const Numbers& slots_;
  PerSample scale_start_;
};

}  // namespace h5feed
