#include "plan/selection.h"

#include <algorithm>
#include <tuple>

#include "runtime/error.h"

namespace h5feed {
namespace {

struct GridAxis {
  int64_t extent;  // of a chunk
  int64_t stride;  // in bytes, within a chunk
  int64_t pitch;   // in chunk numbers
};

using Grid = std::vector<GridAxis>;

// The part of one factor that falls in one chunk. Its terms add up over the factors.
struct Piece {
  int64_t number;
  int64_t src;
  int64_t dst;
  Loop loop;
};

Grid make_grid(const Form& form, const int64_t* shape) {
  const size_t ndim = size_t(form.ndim);
  Grid grid(ndim);
  int64_t pitch = 1, stride = form.itemsize;
  for (size_t axis = ndim; axis-- > 0;) {
    grid[axis].extent = form.chunks.empty() ? shape[axis] : form.chunks[axis];
    grid[axis].pitch = pitch;
    pitch *= (shape[axis] - 1) / grid[axis].extent + 1;
  }
  for (size_t i = 0; i < ndim; ++i) {
    GridAxis& axis = grid[form.fortran ? i : ndim - 1 - i];
    axis.stride = stride;
    stride *= axis.extent;
  }
  return grid;
}

std::vector<Piece> split_steps(const Factor& factor, const Grid& grid, int64_t dst_step) {
  const GridAxis& axis = grid[size_t(factor.axes[0])];
  int64_t start = factor.start, step = factor.count > 1 ? factor.step : 1, dst = 0;
  if (step < 0) {  // walk the source forwards and the output backwards
    start += (factor.count - 1) * step;
    dst = (factor.count - 1) * dst_step;
    step = -step;
    dst_step = -dst_step;
  }
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < factor.count;) {
    const int64_t position = start + i * step, within = position % axis.extent;
    const int64_t count = std::min(factor.count - i, (axis.extent - 1 - within) / step + 1);
    pieces.push_back({position / axis.extent * axis.pitch, within * axis.stride, dst + i * dst_step,
                      Loop{count, count > 1 ? step * axis.stride : 0, dst_step}});
    i += count;
  }
  return pieces;
}

struct Point {
  int64_t number, src, dst;
};

Loop loop_over(const Point* points, int64_t count, int64_t stride, Lists& lists) {
  if (count == 1) return Loop{};
  Loop loop{count, points[1].src - points[0].src, points[1].dst - points[0].dst};
  const auto uneven = [&](const Point& a, const Point& b) {
    return b.src - a.src != loop.src_step || b.dst - a.dst != loop.dst_step;
  };
  if (std::adjacent_find(points, points + count, uneven) == points + count) return loop;
  int64_t* list = lists.emplace_back(size_t(2 * count)).data();
  for (int64_t i = 0; i < count; ++i) {
    list[i] = points[i].src - points[0].src;
    list[count + i] = points[i].dst - points[0].dst;
  }
  return Loop{count, stride, 0, list, list + count};
}

std::vector<Piece> split_points(const Factor& factor, const Grid& grid, int64_t dst_step,
                                Lists& lists) {
  std::vector<Point> points(size_t(factor.count));
  const int64_t* position = factor.points;
  int64_t stride = 0;
  for (int64_t i = 0; i < factor.count; ++i) {
    Point point{0, 0, factor.places ? factor.places[i] : i * dst_step};
    for (const int64_t index : factor.axes) {
      const GridAxis& axis = grid[size_t(index)];
      const int64_t chunk = *position < axis.extent ? 0 : *position / axis.extent;
      point.number += chunk * axis.pitch;
      point.src += (*position++ - chunk * axis.extent) * axis.stride;
      stride = std::max(stride, axis.stride);
    }
    points[size_t(i)] = point;
  }
  const auto before = [](const Point& a, const Point& b) {
    return std::tie(a.number, a.src) < std::tie(b.number, b.src);
  };
  if (!std::is_sorted(points.begin(), points.end(), before)) {
    std::sort(points.begin(), points.end(), before);
  }
  std::vector<Piece> pieces;
  for (size_t i = 0, stop = 0; i < points.size(); i = stop) {
    const Point& first = points[i];
    while (stop < points.size() && points[stop].number == first.number) ++stop;
    pieces.push_back(
        {first.number, first.src, first.dst, loop_over(&first, int64_t(stop - i), stride, lists)});
  }
  return pieces;
}

void check_bounds(const Factor& factor, const int64_t* shape) {
  const auto check = [&](int64_t position, int64_t axis) {
    if (position < 0 || position >= shape[axis]) throw std::out_of_range("index out of range");
  };
  if (factor.points) {
    const int64_t* position = factor.points;
    for (int64_t i = 0; i < factor.count; ++i) {
      for (const int64_t axis : factor.axes) check(*position++, axis);
    }
  } else if (factor.count > 0) {
    require(factor.axes.size() == 1 && factor.step != 0 && factor.step > -kMaxSize, "bad slice");
    check(factor.start, factor.axes[0]);
    const int64_t reach = times(factor.count - 1, std::abs(factor.step));
    check(factor.start + (factor.step < 0 ? -reach : reach), factor.axes[0]);
  }
}

}  // namespace

int64_t complete(Selection& selection, const Form& form, const int64_t* shape, int64_t first_axis) {
  std::vector<bool> used(size_t(form.ndim));
  int64_t size = form.itemsize;
  for (const Factor& factor : selection) {
    for (const int64_t axis : factor.axes) {
      require(axis >= first_axis && axis < form.ndim && !used[size_t(axis)], "bad axis");
      used[size_t(axis)] = true;
    }
    check_bounds(factor, shape);
    size = times(size, factor.count);
  }
  for (int64_t axis = first_axis; axis < form.ndim; ++axis) {
    if (used[size_t(axis)]) continue;
    selection.push_back({{axis}, shape[axis]});
    size = times(size, shape[axis]);
  }
  return size;
}

void for_each_chunk(const Selection& selection, const Form& form, const int64_t* shape,
                    Lists& lists, const std::function<void(int64_t, Box&&)>& visit) {
  if (block_size(form, shape) == 0) return;
  for (const Factor& factor : selection) {
    if (factor.count == 0) return;
  }
  const Grid grid = make_grid(form, shape);
  std::vector<std::vector<Piece>> pieces(selection.size());
  int64_t dst_step = form.itemsize;
  for (size_t i = selection.size(); i-- > 0;) {
    const Factor& factor = selection[i];
    pieces[i] = factor.points ? split_points(factor, grid, dst_step, lists)
                              : split_steps(factor, grid, dst_step);
    if (i > 0) dst_step *= factor.count;
  }

  std::vector<size_t> at(selection.size());
  for (bool more = true; more;) {
    Box box;
    box.run = form.itemsize;
    box.loops.reserve(at.size());
    int64_t number = 0;
    for (size_t i = 0; i < at.size(); ++i) {
      const Piece& piece = pieces[i][at[i]];
      number += piece.number;
      box.src += piece.src;
      box.dst += piece.dst;
      if (piece.loop.count > 1) box.loops.push_back(piece.loop);
    }
    box.simplify();
    visit(number, std::move(box));
    more = false;
    for (size_t i = at.size(); i-- > 0 && !more;) {
      more = ++at[i] < pieces[i].size();
      if (!more) at[i] = 0;
    }
  }
}

}  // namespace h5feed
