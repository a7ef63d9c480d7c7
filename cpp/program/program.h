// A program is the indexes and the field plans of some datasets, bound once. A batch then needs
// only its samples' numbers, its draws and perhaps its buffers. src/h5feed/fields/plan.py describes
// the plans, whose memory these types borrow.
#pragma once

#include "plan/runs.h"
#include "program/index.h"
#include "program/passes.h"

namespace h5feed {

struct AxisPlan {
  AxisSelection selection;
  int64_t follows;  // the sample axis whose position is added to its start, or -1
  int64_t unit;     // the elements for each step of that position
};

// One buffer of a field. The `out` of each cast is null, and its place in an element is beside it.
struct Target {
  int64_t element_size;  // -1 for Python objects
  std::vector<std::pair<Cast, int64_t>> casts;
};

// How a field reads from those of its arrays that are alike.
struct Variant {
  int64_t label = 0;   // its number in the program
  int64_t output = 0;  // variants with the same number here share their buffers
  int64_t itemsize = 0;
  bool holds_objects = false;
  std::vector<AxisPlan> axes;
  size_t hidden = 0;
  std::vector<Step> steps;
  Numbers shape;  // a negative number `n` stands for the length of the axis `-1 - n`
  std::vector<Target> targets;
  std::shared_ptr<const ColumnChoice> columns;
  // If there are any, the read goes to a buffer of `first_target`'s type, and these take it on.
  std::vector<Pass> passes;
  Target first_target{};
  // For one of the arrays that a field joins: the axis, or -1, and where on it this one starts.
  int64_t join_axis = -1, join_start = 0;
};

struct FieldPlan {
  int64_t dataset = 0;
  const Table* table = nullptr;
  const Table* ragged = nullptr;  // if it is set, its rows are runs of `table`'s arrays
  bool direct = false;            // as in `Access`
  bool pads_episodes = false;     // whether a sample can reach outside its episode
  std::vector<Variant> variants;
  View<int32_t> variant_of;  // for each entry, with -1 where it has no array; empty for the first
  View<int64_t> starts;      // if a sample can reach into the next entry, as in `split_at_entries`

  // Whether some samples of a batch may be read apart from the others.
  bool is_divided() const { return starts.size || pads_episodes; }
};

// The samples of a batch that share the buffers of one field, in which they lie end to end.
struct Piece {
  const Variant* variant;
  Numbers slots{};                // their places in the batch, in rising order
  std::vector<Numbers> shapes{};  // one for all of them, or one for each
  int64_t size = 0;               // in elements
  std::vector<Buffer> buffers{};  // for each target; null where Python has to make it
};

struct Program {
  std::vector<Grid> grids;
  Numbers firsts;  // the number at which each dataset's samples start
  // For each field, the plans of the datasets that read it from files, in the datasets' order. A
  // dataset has several if the field joins arrays.
  std::vector<std::vector<FieldPlan>> fields;
  mutable std::atomic<Pace> pace{Pace::quick};

  // Throws unless the plans fit the grids. Planning relies on it.
  void validate() const;
};

// One batch of a program, which must outlive it.
class Batch {
 public:
  // `given` has the buffers of each field, unless the batch is to take its own.
  Batch(const Program& program, Numbers numbers, Draws draws,
        std::vector<std::vector<Bytes>> given);

  // Plans the first round. The batch must outlive the last.
  void begin(Plan& plan);
  // They are known once the field's reads have been planned.
  const std::vector<Piece>& pieces(size_t field) const { return pieces_.at(field); }

 private:
  // The samples that one variant reads.
  struct Group {
    const FieldPlan* plan;
    const Variant* variant;
    const Numbers& slots;
    const Samples& samples;
    Runs runs{};
    Read read{};
    Numbers origins{};  // for each axis of the read, its place among the variant's, or -1
    std::shared_ptr<std::vector<SamplePasses>> passes{};  // for each sample, if the variant has any
    int64_t own_size = 0;                                 // the elements that are read for those

    PerSample length(int64_t axis) const;
    PerSample size() const;
    // For each of the sample's axes, the elements of the buffer from one position to the next.
    std::vector<PerSample> pitches() const;
  };

  void select(Plan& plan, size_t field);
  void apply_steps(std::list<Group>& groups) const;
  void place(size_t field);
  void allocate(size_t field);
  void add_reads(Plan& plan, size_t field, Group& group);
  void plan_passes(Group& group) const;
  void add_passes(Plan& plan, Group& group, const Piece& piece);

  const Program& program_;
  Numbers numbers_;
  const int64_t count_;
  const Draws draws_;
  const std::vector<std::vector<Bytes>> given_;
  std::list<std::pair<Numbers, Samples>> parts_;  // which the groups of all fields share
  std::vector<std::list<Group>> groups_;
  std::vector<std::vector<Piece>> pieces_;
  std::vector<size_t>
      unlocated_;  // for each field, how many of its groups still wait for their runs
  std::list<std::vector<std::byte>> scales_;
};

}  // namespace h5feed
