#include "program/program.h"

#include <utility>

#include "program/across.h"
#include "program/episodes.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

Numbers take(const Numbers& all, const Numbers& some) {
  Numbers result(some.size());
  for (size_t i = 0; i < some.size(); ++i) result[i] = all[size_t(some[i])];
  return result;
}

PerSample variants_of(const FieldPlan& plan, const PerSample& entries) {
  if (!plan.variant_of.size) return 0;
  return PerSample::combine([&](int64_t entry) { return plan.variant_of[entry]; }, entries);
}

void add_casts(Read& read, const Target& target, const Buffer& buffer, int64_t length) {
  for (const auto& [cast, offset] : target.casts) {
    Cast& bound = read.casts.emplace_back(cast);
    bound.out = buffer.get() + (length ? offset : 0), bound.length = length;
  }
}

void validate_variant(const Variant& variant, const FieldPlan& plan, const Grid& grid) {
  for (const auto& [selection, follows, unit] : variant.axes) {
    require(follows < int64_t(grid.strides.size()), "an axis follows no sample axis");
    require(!selection.reshapes() && !selection.start.varies(),
            "a plan is the same for all samples");
    require(selection.length[0] >= 0 || selection.axes.size() == 1, "only one axis can be whole");
    for (const int64_t axis : selection.axes) {
      require(axis >= 0 && kShape + axis < plan.table->width, "bad axis");
    }
  }
}

}  // namespace

void Program::validate() const {
  require(!grids.empty() && grids.size() == firsts.size(), "each dataset needs a grid");
  for (const Grid& grid : grids) grid.validate();
  for (const std::vector<FieldPlan>& field : fields) {
    for (const FieldPlan& plan : field) {
      const Grid& grid = grids.at(size_t(plan.dataset));
      require(plan.table->count() == grid.entries && !plan.variants.empty(),
              "an entry has no array");
      require(!plan.ragged || grid.strides.size() == 1, "ragged rows lie along one axis");
      require(!plan.starts.size || plan.starts.size == grid.entries + 1, "an entry has no start");
      require(!plan.variant_of.size || plan.variant_of.size == grid.entries,
              "an entry has no variant");
      for (int64_t i = 0; i < plan.variant_of.size; ++i) {
        require(plan.variant_of[i] >= -1 && plan.variant_of[i] < int64_t(plan.variants.size()),
                "no such variant");
      }
      for (const Variant& variant : plan.variants) validate_variant(variant, plan, grid);
    }
  }
}

Batch::Batch(const Program& program, Numbers numbers, Draws draws,
             std::vector<std::vector<Bytes>> given)
    : program_(program),
      numbers_(std::move(numbers)),
      count_(int64_t(numbers_.size())),
      draws_(draws),
      given_(std::move(given)),
      pieces_(program.fields.size()) {}

void Batch::begin(Plan& plan) {
  const Numbers& firsts = program_.firsts;
  PerSample datasets;
  if (firsts.size() > 1) {
    datasets = PerSample::of(count_, [&](int64_t i) {
      return last_reached(firsts.data(), int64_t(firsts.size()), numbers_[size_t(i)]);
    });
  }
  groups_.resize(program_.fields.size());
  for (auto& [dataset, own_slots] : groups(datasets, count_)) {
    Numbers numbers = take(numbers_, own_slots);
    for (int64_t& number : numbers) number -= firsts[size_t(dataset)];
    const Grid& grid = program_.grids[size_t(dataset)];
    const auto& [slots, samples] =
        parts_.emplace_back(std::move(own_slots), grid.samples(std::move(numbers)));
    for (size_t field = 0; field < groups_.size(); ++field) {
      const std::vector<FieldPlan>& plans = program_.fields[field];
      const auto is_before = [wanted = dataset](const FieldPlan& each) {
        return each.dataset < wanted;
      };
      auto own = std::partition_point(plans.begin(), plans.end(), is_before);
      for (; own != plans.end() && own->dataset == dataset; ++own) {
        const PerSample variants = count_ ? variants_of(*own, samples.entries) : 0;
        if (!variants.varies()) {
          if (variants[0] >= 0)
            groups_[field].push_back({&*own, &own->variants[size_t(variants[0])], slots, samples});
          continue;
        }
        for (const auto& [number, some] : groups(variants, samples.count)) {
          if (number < 0) continue;
          const auto& part = parts_.emplace_back(take(slots, some), samples.take(some));
          groups_[field].push_back(
              {&*own, &own->variants[size_t(number)], part.first, part.second});
        }
      }
    }
  }

  // A field is selected once all its ragged rows have been found, because `Pad` sees all of them.
  unlocated_.assign(groups_.size(), 1);
  for (size_t field = 0; field < groups_.size(); ++field) {
    for (Group& group : groups_[field]) {
      if (!group.plan->ragged) continue;
      ++unlocated_[field];
      const Samples& samples = group.samples;
      find_runs(plan, *group.plan->ragged, samples.entries, samples.positions[0], samples.count,
                group.variant->itemsize, group.plan->direct,
                [this, field, &group](Plan& next, const Runs& runs) {
                  group.runs = runs;
                  if (--unlocated_[field] == 0) select(next, field);
                });
    }
    if (--unlocated_[field] == 0) select(plan, field);
  }
}

void Batch::select(Plan& plan, size_t field) {
  for (Group& group : groups_[field]) {
    const Table& table = *group.plan->table;
    const Samples& samples = group.samples;
    Read& read = group.read;
    read.table = &table, read.count = samples.count, read.arrays = samples.entries;
    read.direct = group.plan->direct;
    read.selection.reserve(group.variant->axes.size());
    for (const auto& [selection, follows, unit] : group.variant->axes) {
      if (group.plan->is_divided()) group.origins.push_back(int64_t(read.selection.size()));
      AxisSelection& axis = read.selection.emplace_back(selection);
      if (follows >= 0 && group.plan->ragged) {
        axis.start = PerSample(group.runs.starts), axis.length = PerSample(group.runs.lengths);
      } else if (follows >= 0) {
        axis.start = PerSample::combine(
            [by = unit](int64_t start, int64_t position) { return start + position * by; },
            axis.start, samples.positions[size_t(follows)]);
      } else if (axis.length[0] < 0) {
        const auto extent = [&](int64_t array) {
          return table.array(array)[kShape + axis.axes[0]];
        };
        axis.length = samples.count ? PerSample::combine(extent, samples.entries) : 0;
      }
    }
  }
  try {
    apply_steps(groups_[field]);
    for (Group& group : groups_[field]) plan_passes(group);
  } catch (ShapeError& error) {
    error.field = int64_t(field);
    throw;
  }
  place(field);
  allocate(field);
  for (Group& group : groups_[field]) add_reads(plan, field, group);
  groups_[field].clear();
}

// The groups go in step from one `Pad` without a length to the next.
void Batch::apply_steps(std::list<Group>& groups) const {
  struct Progress {
    Group& group;
    Transforming selection;
    size_t next;
  };
  std::vector<Progress> all;
  for (Group& group : groups) {
    if (group.variant->steps.empty()) continue;
    all.push_back(
        {group, {std::move(group.read.selection), group.variant->hidden, group.slots}, 0});
  }
  int64_t longest = -1;
  do {
    const int64_t given = std::exchange(longest, -1);
    for (auto& [group, selection, next] : all) {
      const std::vector<Step>& steps = group.variant->steps;
      for (bool has_length = given >= 0; next < steps.size(); ++next, has_length = false) {
        const Step& step = steps[next];
        if (step.size == Step::kLongest && !has_length) {
          longest = std::max(longest, selection.longest(step.axes.at(0)));
          break;
        }
        selection.apply(step, draws_, given);
      }
    }
  } while (longest >= 0);
  for (auto& [group, selection, next] : all) {
    group.read.selection = selection.finish(group.origins, group.read.scale_start);
  }
}

PerSample Batch::Group::length(int64_t axis) const {
  const int64_t given = variant->shape[size_t(axis)];
  if (given >= 0) return given;
  if (!passes) return read.selection.at(size_t(-1 - given)).length;
  return PerSample::of(read.count,
                       [&](int64_t i) { return (*passes)[size_t(i)].shape().at(size_t(axis)); });
}

std::vector<PerSample> Batch::Group::pitches() const {
  std::vector<PerSample> found(variant->shape.size(), 1);
  for (size_t axis = found.size(); axis-- > 1;)
    found[axis - 1] = PerSample::combine(times, found[axis], length(int64_t(axis)));
  return found;
}

void Batch::plan_passes(Group& group) const {
  if (group.variant->passes.empty()) return;
  group.passes = std::make_shared<std::vector<SamplePasses>>();
  group.passes->reserve(group.slots.size());
  for (size_t i = 0; i < group.slots.size(); ++i) {
    Numbers shape;
    for (size_t axis = group.variant->hidden; axis < group.read.selection.size(); ++axis) {
      shape.push_back(group.read.selection[axis].length[int64_t(i)]);
    }
    group.passes->emplace_back(group.variant->passes, std::move(shape), draws_, group.slots[i]);
  }
}

PerSample Batch::Group::size() const {
  PerSample product = 1;
  for (size_t axis = 0; axis < variant->shape.size(); ++axis)
    product = PerSample::combine(times, product, length(int64_t(axis)));
  return product;
}

// Gives each sample its piece, its shape, and its place in the buffers.
void Batch::place(size_t field) {
  std::list<Group>& groups = groups_[field];
  std::vector<Piece>& pieces = pieces_[field];
  const auto by_output = [](const Group& a, const Group& b) {
    return a.variant->output < b.variant->output;
  };
  groups.sort(by_output);
  Numbers sizes, places;  // for each slot
  std::vector<Numbers> shapes;
  for (auto first = groups.begin(), stop = first; first != groups.end(); first = stop) {
    while (stop != groups.end() && !by_output(*first, *stop)) ++stop;
    Piece& piece = pieces.emplace_back(Piece{first->variant, first->slots, {{}}});
    bool is_even = true;
    for (auto group = first; group != stop; ++group) {
      is_even &= group->variant->shape.size() == first->variant->shape.size();
      for (size_t axis = 0; is_even && axis < group->variant->shape.size(); ++axis) {
        if (group == first) piece.shapes[0].push_back(group->length(int64_t(axis))[0]);
        is_even = group->length(int64_t(axis)).is(piece.shapes[0][axis]);
      }
    }
    if (is_even && std::next(first) == stop && !first->plan->is_divided() && !first->passes &&
        first->variant->join_axis < 0) {  // the reads go end to end
      piece.size = times(first->read.count, first->size()[0]);
      continue;
    }

    sizes.assign(size_t(count_), -1), places.resize(size_t(count_));
    if (!is_even) shapes.assign(size_t(count_), {}), piece.shapes.clear();
    for (auto group = first; group != stop; ++group) {
      const PerSample size = group->size();
      for (int64_t i = 0; i < group->read.count; ++i)
        sizes[size_t(group->slots[size_t(i)])] = size[i];
      for (size_t axis = 0;
           !is_even && group->variant->join_start == 0 && axis < group->variant->shape.size();
           ++axis) {
        const PerSample length = group->length(int64_t(axis));
        for (int64_t i = 0; i < group->read.count; ++i)
          shapes[size_t(group->slots[size_t(i)])].push_back(length[i]);
      }
    }
    piece.slots.clear(), piece.slots.reserve(sizes.size());
    for (size_t slot = 0; slot < sizes.size(); ++slot) {
      if (sizes[slot] < 0) continue;
      piece.slots.push_back(int64_t(slot));
      places[slot] = std::exchange(piece.size, times(piece.size + sizes[slot], 1));
      if (!is_even) piece.shapes.push_back(std::move(shapes[slot]));
    }
    for (auto group = first; group != stop; ++group)
      group->read.places = PerSample(take(places, group->slots));
  }
}

void Batch::allocate(size_t field) {
  const bool is_given = field < given_.size() && !given_[field].empty();
  for (Piece& piece : pieces_[field]) {
    for (const Target& target : piece.variant->targets) {
      const int64_t size = times(piece.size, std::max<int64_t>(target.element_size, 0));
      if (!is_given) {
        piece.buffers.push_back(target.element_size < 0 ? nullptr : take_buffer(size));
        continue;
      }
      const Bytes given = given_[field].at(piece.buffers.size());
      require(given.size == size && int64_t(piece.slots.size()) == count_,
              "a buffer does not fit its field");
      piece.buffers.emplace_back(Buffer(), given.data);
    }
  }
}

// Sends the group's read to a buffer of its own, from which the next round takes each sample
// through its passes.
void Batch::add_passes(Plan& plan, Group& group, const Piece& piece) {
  Read& read = group.read;
  const Variant& variant = *group.variant;
  PerSample sizes = 1;
  for (const AxisSelection& axis : read.selection)
    sizes = PerSample::combine(times, sizes, axis.length);
  const PerSample sources = PerSample::of(read.count, [&](int64_t i) {
    return std::exchange(group.own_size, times(group.own_size + sizes[i], 1));
  });
  const int64_t itemsize = variant.first_target.element_size;
  read.own = take_buffer(times(group.own_size, itemsize));
  std::vector<Destination> destinations;
  const std::vector<PerSample> pitches =
      variant.join_axis > 0 ? group.pitches() : std::vector<PerSample>();
  for (int64_t i = 0; i < read.count; ++i) {
    destinations.push_back({piece.buffers.at(0).get(), piece.size, read.places[i]});
    for (const PerSample& pitch : pitches) destinations.back().pitches.push_back(pitch[i]);
  }
  read.places = sources;
  plan.then([=, all = group.passes, buffer = read.own](Plan& next) {
    int64_t cost = 0;
    for (size_t begin = 0, end = 1; end <= all->size(); ++end) {
      if ((cost += (*all)[end - 1].cost()) < 4 * kTaskCost && end < all->size()) continue;
      // The references are to what this function has captured, which is kept until the end.
      const auto run = [&, begin, end, misfit = &next.misfit()] {
        for (size_t i = begin; i < end; ++i)
          (*all)[i].run(buffer.get() + sources[int64_t(i)] * itemsize, destinations[i], *misfit);
      };
      next.add(run, std::exchange(cost, 0));
      begin = end;
    }
  });
}

void Batch::add_reads(Plan& plan, size_t field, Group& group) {
  const Variant& own = *group.variant;
  if (own.targets.empty() || group.read.count == 0) return;  // only its shape is wanted
  const auto is_earlier = [&](const Piece& each) { return each.variant->output < own.output; };
  const Piece& piece =
      *std::partition_point(pieces_[field].begin(), pieces_[field].end(), is_earlier);
  std::vector<AxisSelection>& selection = group.read.selection;
  if (own.join_axis >= 0) {
    const std::vector<PerSample> pitches = group.pitches();
    const auto moved = [&](int64_t place, int64_t pitch) { return place + own.join_start * pitch; };
    group.read.places =
        PerSample::combine(moved, group.read.places, pitches.at(size_t(own.join_axis)));
    for (size_t i = 0; i < pitches.size() && !group.passes; ++i)
      selection.at(own.hidden + i).pitch = pitches[i];
  }
  if (group.passes) add_passes(plan, group, piece);
  const auto add = [&](Read read, const Variant& variant) {
    read.itemsize = variant.itemsize, read.label = variant.label,
    read.columns = variant.columns.get();
    read.output = piece.variant->output;
    if (group.passes) add_casts(read, variant.first_target, read.own, group.own_size);
    for (size_t i = 0; i < variant.targets.size() && !variant.holds_objects && !group.passes; ++i) {
      require(variant.targets[i].element_size == piece.variant->targets.at(i).element_size,
              "variants that share a buffer differ in their types");
      add_casts(read, variant.targets[i], piece.buffers[i], piece.size);
    }
    // Python would not know of scales that were made here.
    if (read.table->is_native()) repeat_scales(read, scales_);
    plan.add(std::move(read));
  };
  const FieldPlan& its_plan = *group.plan;
  if (!its_plan.is_divided()) return add(std::move(group.read), own);

  const auto follows_last = [&](int64_t origin) {
    return origin >= 0 &&
           own.axes[size_t(origin)].follows + 1 == int64_t(group.samples.positions.size());
  };
  const Numbers& origins = group.origins;
  const auto rows =
      size_t(std::find_if(origins.begin(), origins.end(), follows_last) - origins.begin());
  int64_t size = group.size()[0];
  if (its_plan.starts.size && (!own.steps.empty() || group.passes)) {  // the rows may be any axis
    PerSample pitch = 1;
    for (size_t i = selection.size(); i-- > 0;
         pitch = PerSample::combine(times, pitch, selection[i].length)) {
      if (selection[i].pitch.is(0)) selection[i].pitch = pitch;
    }
    size = pitch.largest();
  }
  const auto add_pieces = [&](const Read& pieces) {
    for (const auto& [number, some] : groups(variants_of(its_plan, pieces.arrays), pieces.count)) {
      if (some.empty()) continue;
      // Its arrays may have the same axes in another order.
      const Variant& variant = its_plan.variants.at(size_t(number));
      Read read = pieces.take(some);
      for (size_t i = 0; i < origins.size(); ++i) {
        if (origins[i] >= 0)
          read.selection[i].axes = variant.axes.at(size_t(origins[i])).selection.axes;
      }
      add(std::move(read), variant);
    }
  };
  std::vector<Read> reads{std::move(group.read)};
  if (its_plan.pads_episodes)
    reads = keep_within(std::move(reads[0]), rows, group.samples.lows, group.samples.highs);
  for (Read& read : reads) {
    if (!its_plan.starts.size) {
      add(std::move(read), own);
      continue;
    }
    for (const Read& pieces : split_at_entries(std::move(read), rows, its_plan.starts, size))
      add_pieces(pieces);
  }
}

}  // namespace h5feed
