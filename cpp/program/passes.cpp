#include "program/passes.h"

#include <numeric>

#include "plan/plan.h"
#include "resample/resample.h"

namespace h5feed {
namespace {

constexpr int64_t kResamplingCost = 16;  // for each element

using Matrix = decltype(Warp::matrix);

int64_t size_of(const Numbers& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, times);
}

// The draws are for whether to warp at all, the zoom, each axis's shift, and each plane's angle.
Warp drawn_warp(const Step& step, const Numbers& shape, const Draws& draws, int64_t slot) {
  const size_t rank = step.axes.size();
  const auto within = [&](size_t range, size_t nth) {
    const double low = step.ranges.at(2 * range), high = step.ranges.at(2 * range + 1);
    return low + draws.at(slot, step.column + int64_t(nth)) * (high - low);
  };
  Matrix inverse{};
  for (size_t i = 0; i < rank; ++i) inverse[i][i] = 1 / within(1, 1);
  for (size_t plane = 0; plane < (rank == 2 ? 1 : 3); ++plane) {
    const double angle = within(0, 2 + rank + plane) * std::acos(-1.0) / 180;
    // Quarter turns come out exact, so that they mix no neighbours in.
    const auto tidy = [](double value) { return std::fabs(value) < 1e-15 ? 0 : value; };
    const double cos = tidy(std::cos(angle)), sin = tidy(std::sin(angle));
    auto &first = inverse[plane], &second = inverse[(plane + 1) % rank];
    for (size_t k = 0; k < rank; ++k) {
      const double a = first[k], b = second[k];
      first[k] = cos * a + sin * b, second[k] = cos * b - sin * a;
    }
  }
  Warp warp{step.axes, {}, {}, step.fill};
  std::sort(warp.axes.begin(), warp.axes.end());
  const auto place = [&](size_t i) {
    return size_t(std::find(warp.axes.begin(), warp.axes.end(), step.axes[i]) - warp.axes.begin());
  };
  const auto length = [&](size_t i) { return double(shape.at(size_t(step.axes[i]))); };
  for (size_t i = 0; i < rank; ++i) {
    warp.offset[place(i)] = (length(i) - 1) / 2;
    for (size_t k = 0; k < rank; ++k) {
      warp.matrix[place(i)][place(k)] = inverse[i][k];
      warp.offset[place(i)] -= inverse[i][k] * ((length(k) - 1) / 2 + within(2, 2 + k) * length(k));
    }
  }
  return warp;
}

bool changes_nothing(const std::vector<AxisSelection>& selection, const Numbers& shape) {
  for (size_t i = 0; i < selection.size(); ++i) {
    const AxisSelection& axis = selection[i];
    if (axis.axes != Numbers{int64_t(i)} || !axis.length.is(shape[i]) || !axis.start.is(0) ||
        !axis.step.is(1) || !axis.low.is(0) || axis.high[0] < shape[i]) {
      return false;
    }
  }
  return true;
}

}  // namespace

SamplePasses::SamplePasses(const std::vector<Pass>& passes, Numbers shape, const Draws& draws,
                           int64_t slot)
    : draws_(draws), slot_(slot), shape_(std::move(shape)) {
  const Numbers slots{slot};
  planned_.reserve(passes.size());
  for (const Pass& pass : passes) {
    Planned& planned = planned_.emplace_back(Planned{pass, shape_, shape_});
    auto step = pass.steps.begin();
    if (step != pass.steps.end() && step->resamples()) {
      const bool resizes = step->kind == Step::Kind::resize;
      require(resizes || step->axes.size() == 2 || step->axes.size() == 3,
              "a warp has two or three axes");
      for (size_t i = 0; i < step->axes.size(); ++i) {
        int64_t& length = planned.resampled.at(size_t(step->axes[i]));
        if (resizes && length == 0) throw ShapeError(step->transform, slot, shape_);
        if (resizes) length = step->shape.at(i);
      }
      planned.resamples = size_of(planned.resampled) > 0 &&
                          (resizes ? planned.resampled != shape_
                                   : draws.at(slot, step->column) < step->probability);
      cost_ += kResamplingCost * std::max(size_of(shape_), size_of(planned.resampled));
      ++step;
    }
    std::vector<AxisSelection> whole(shape_.size());
    for (size_t i = 0; i < whole.size(); ++i)
      whole[i].axes = {int64_t(i)}, whole[i].length = planned.resampled[i];
    Transforming selection(std::move(whole), 0, slots);
    for (; step != pass.steps.end(); ++step) selection.apply(*step, draws, -1);
    Numbers origins;
    planned.read.selection = selection.finish(origins, planned.read.scale_start);
    planned.copies = !pass.cast.raw || !changes_nothing(planned.read.selection, planned.resampled);
    shape_.clear();
    for (const AxisSelection& axis : planned.read.selection) shape_.push_back(axis.length[0]);
    cost_ += 4096 + times(planned.size = size_of(shape_), pass.cast.to.size);
  }
}

void SamplePasses::resample(const Planned& planned, const std::byte* from, std::byte* to) const {
  const Step& step = planned.pass.steps[0];
  const Image image{from, planned.pass.type, planned.given};
  if (step.kind == Step::Kind::resize) return resize(image, planned.resampled, step.linear, to);
  warp(image, drawn_warp(step, planned.given, draws_, slot_), step.linear, to);
}

void SamplePasses::copy(Planned& planned, const std::byte* from, const Destination& to,
                        std::atomic<bool>& misfit) {
  const int64_t itemsize = planned.pass.type.size;
  Numbers row(kShape);
  row.insert(row.end(), planned.resampled.begin(), planned.resampled.end());
  Table table;
  table.encodings.push_back(
      {Storage::memory, itemsize, int64_t(planned.resampled.size()), false, {}, {}, {}, 0});
  table.arrays = {row.data(), table.width = int64_t(row.size())};
  table.memory = {from, size_of(planned.resampled) * itemsize};

  Read& read = planned.read;
  read.table = &table, read.count = 1, read.itemsize = itemsize, read.places = to.place;
  for (size_t i = 0; i < to.pitches.size(); ++i) read.selection.at(i).pitch = to.pitches[i];
  Cast& cast = read.casts.emplace_back(planned.pass.cast);
  cast.out = to.data, cast.length = to.length;
  std::list<std::vector<std::byte>> scales;
  repeat_scales(read, scales);
  Plan plan(misfit);
  plan.add(std::move(read));
  for (const Task& task : plan.tasks()) task();
}

void SamplePasses::run(const std::byte* from, const Destination& to, std::atomic<bool>& misfit) {
  Buffer held;
  for (Planned& planned : planned_) {
    const bool is_last = &planned == &planned_.back();
    const int64_t itemsize = planned.pass.type.size;
    if (planned.resamples && is_last && !planned.copies && to.pitches.empty()) {
      require(to.place >= 0 && to.place + planned.size <= to.length, "the output is too small");
      return resample(planned, from, to.data + to.place * itemsize);
    }
    if (planned.resamples) {
      const Buffer result = take_buffer(times(size_of(planned.resampled), itemsize));
      resample(planned, from, result.get());
      from = (held = result).get();
    }
    if (is_last) return copy(planned, from, to, misfit);
    if (!planned.copies) continue;
    const Buffer result = take_buffer(planned.size * planned.pass.cast.to.size);
    copy(planned, from, {result.get(), planned.size, 0}, misfit);
    from = (held = result).get();
  }
}

}  // namespace h5feed
