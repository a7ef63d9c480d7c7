// Resamples one sample that is in memory, in C order. The result has the sample's type.
#pragma once

#include <array>

#include "convert/cast.h"

namespace h5feed {

struct Image {
  const std::byte* data;
  Type type;
  std::vector<int64_t> shape;  // no length is zero
};

// As torch's `interpolate`: linear and antialiased where it shrinks, or else "nearest-exact".
void resize(const Image& image, const std::vector<int64_t>& shape, bool linear, std::byte* out);

// Where in the image each element of the result lies, counted in elements on two or three `axes`.
struct Warp {
  std::vector<int64_t> axes;  // in rising order
  std::array<std::array<double, 3>, 3> matrix{};
  std::array<double, 3> offset{};
  double fill = 0;  // what lies outside the image
};

// As torch's `grid_sample`. The result has the image's shape.
void warp(const Image& image, const Warp& how, bool linear, std::byte* out);

}  // namespace h5feed
