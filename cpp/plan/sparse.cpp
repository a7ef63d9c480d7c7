#include "plan/sparse.h"

#include <algorithm>
#include <complex>
#include <cstdlib>
#include <utility>

#include "convert/numbers.h"
#include "plan/runs.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

// Past this many columns for each stored value, clearing the values one by one beats a memset.
constexpr int64_t kFewValues = 32;
// The values of so many bytes are in memory at a time, however many rows a read has.
constexpr int64_t kMostHeld = 32 << 20;

// SciPy adds up the values of a column that is listed twice. For booleans, that is a logical or.
struct Flag {
  uint8_t set;
  void operator+=(Flag other) { set = set || other.set; }
};

struct HalfSum {
  Half value;
  void operator+=(HalfSum other) { value = to_half(widen(value) + widen(other.value)); }
};

// The stored values of some of a read's rows, from `first` on.
struct Stored {
  const SparseRead& read;
  int64_t first;
  Numbers offsets;  // where each row starts in the two buffers, and then their length
  Buffer values, columns;

  int64_t width(int64_t row) const {
    return read.table->array(read.arrays[size_t(row)])[kShape + 1];
  }

  [[noreturn]] void bad_column(int64_t column, int64_t row) const {
    using std::to_string;
    ReadError error(
        Fault::invalid,
        "puts a value of row " + to_string(read.rows[size_t(row)]) + " in column " +
            to_string(column) + ", but the matrix has " + to_string(width(row)) +
            " columns. The file is damaged: write it again, or restore it from a copy.");
    error.site = {-1, read.table->source(read.arrays[size_t(row)], 2), read.table->sources->id};
    throw error;
  }
};

// Calls `visit` with the place in a dense row of each stored value, and that value's number.
template <class Column, class Value, class Visit>
void for_each_value(const Stored& stored, int64_t row, Value* dense, Visit visit) {
  const std::byte* const columns = stored.columns.get();
  const int64_t* const bounds = &stored.offsets[size_t(row - stored.first)];
  const int64_t first = bounds[0], stop = bounds[1], width = stored.width(row);
  const auto column = [&](int64_t i) {
    const int64_t number = load<Column>(columns + i * int64_t(sizeof(Column)));
    if (uint64_t(number) >= uint64_t(width)) stored.bad_column(number, row);
    return number;
  };
  if (!stored.read.columns) {
    for (int64_t i = first; i < stop; ++i) visit(dense[column(i)], i);
    return;
  }
  // The last of the places is that of all further columns.
  const int32_t* const places = stored.read.columns->places.data();
  const auto last = int64_t(stored.read.columns->places.size()) - 1;
  Value spare[8] = {};
  for (int64_t i = first; i < stop; ++i) {
    const int64_t place = places[std::min(column(i), last)];
    Value* const targets[] = {spare + (i & 7), dense + std::max<int64_t>(place, 0)};
    visit(*targets[place >= 0], i);  // a branch would be mispredicted all the time
  }
}

template <class Value, class Column>
void deliver_rows(const Stored& stored, const Range* range, const Range* end) {
  const ColumnChoice* const choice = stored.read.columns;
  const auto width_of = [&](int64_t row) { return choice ? choice->count : stored.width(row); };
  int64_t widest = 0;
  for (const Range* each = range; each < end; ++each)
    widest = std::max(widest, width_of(each->array));
  // The system gives a very wide row only the pages that are touched.
  std::unique_ptr<Value, decltype(&std::free)> dense(nullptr, &std::free);
  const std::byte* const values = stored.values.get();
  const auto add = [values](Value& sum, int64_t i) {
    sum += load<Value>(values + i * int64_t(sizeof(Value)));
  };

  while (range < end) {
    const int64_t row = range->array, width = width_of(row);
    // A whole row that needs no cast is made in its place in the output.
    if (range->box->direct() && range->size == width * int64_t(sizeof(Value))) {
      Value* const target = reinterpret_cast<Value*>(range++->target());
      std::fill_n(target, width, Value{});
      for_each_value<Column>(stored, row, target, add);
      continue;
    }
    if (!dense) dense.reset(static_cast<Value*>(std::calloc(size_t(widest) + 1, sizeof(Value))));
    if (!dense) throw std::bad_alloc();
    for_each_value<Column>(stored, row, dense.get(), add);
    for (; range < end && range->array == row; ++range) {
      range->deliver(reinterpret_cast<std::byte*>(dense.get()) + range->offset);
    }
    const int64_t* const bounds = &stored.offsets[size_t(row - stored.first)];
    if ((bounds[1] - bounds[0]) * kFewValues > width) {
      std::fill_n(dense.get(), width, Value{});
    } else {
      for_each_value<Column>(stored, row, dense.get(), [](Value& sum, int64_t) { sum = Value{}; });
    }
  }
}

using Deliver = void (*)(const Stored&, const Range*, const Range*);

// Signed integers are added as unsigned ones, which wrap round as NumPy's do.
template <class Column>
Deliver for_type(Type type) {
  using Long = long double;
  if (type.kind == 'b') return deliver_rows<Flag, Column>;
  if (type.kind == 'u') type.kind = 'i';
  if (type == Type{'i', 1}) return deliver_rows<uint8_t, Column>;
  if (type == Type{'i', 2}) return deliver_rows<uint16_t, Column>;
  if (type == Type{'i', 4}) return deliver_rows<uint32_t, Column>;
  if (type == Type{'i', 8}) return deliver_rows<uint64_t, Column>;
  if (type == Type{'f', 2}) return deliver_rows<HalfSum, Column>;
  if (type == Type{'f', 4}) return deliver_rows<float, Column>;
  if (type == Type{'f', 8}) return deliver_rows<double, Column>;
  if (type == Type{'f', sizeof(Long)}) return deliver_rows<Long, Column>;
  if (type == Type{'c', 8}) return deliver_rows<std::complex<float>, Column>;
  if (type == Type{'c', 16}) return deliver_rows<std::complex<double>, Column>;
  require(type == Type{'c', 2 * sizeof(Long)}, "the core cannot add values of this type");
  return deliver_rows<std::complex<Long>, Column>;
}

// Reads the values of as many rows as may be held, from `first` on, and then those that are left.
void add_rows(Plan& plan, const SparseRead& read, std::shared_ptr<const Runs> runs, size_t first) {
  const Table &table = *read.table, &sources = *table.sources;
  const Type type = table.encoding(table.array(read.arrays[first])).type;
  const auto stored = std::make_shared<Stored>(Stored{read, int64_t(first), {0}, nullptr, nullptr});
  size_t stop = first;
  bool narrow = true;
  for (; stop < read.rows.size() && stored->offsets.back() < kMostHeld / (type.size + 4); ++stop) {
    stored->offsets.push_back(stored->offsets.back() + runs->lengths[stop]);
    const Type own = sources.encoding(sources.array(table.source(read.arrays[stop], 2))).type;
    narrow &= own.size < 4 || own == Type{'i', 4};
  }
  const auto count = int64_t(stop - first);
  const auto part = [&](const Numbers& all) {
    return PerSample(Numbers(&all[first], &all[first] + count));
  };
  const auto fetch = [&](int64_t nth, Type as) {
    const auto source = [&](int64_t array) { return table.source(array, nth); };
    return read_runs(plan, sources, PerSample::combine(source, part(read.arrays)),
                     part(runs->starts), part(runs->lengths), count, as, read.direct);
  };
  stored->values = fetch(0, type), stored->columns = fetch(2, {'i', narrow ? 4 : 8});
  const Deliver deliver = narrow ? for_type<int32_t>(type) : for_type<int64_t>(type);

  plan.then([=, &read](Plan& next) {
    const auto first_range = [&](size_t row) {
      const auto before = [row](const Range& range) { return size_t(range.array) < row; };
      return std::partition_point(read.ranges.data(), read.ranges.data() + read.ranges.size(),
                                  before);
    };
    const Range *begin = first_range(first), *const end = first_range(stop);
    int64_t cost = 0;
    for (const Range* range = begin; range < end;) {
      const int32_t row = range->array;
      const int64_t* const bounds = &stored->offsets[size_t(row) - first];
      for (cost += 16 * (bounds[1] - bounds[0]); range < end && range->array == row; ++range)
        cost += range->cost();
      if (cost < kTaskCost && range < end) continue;
      next.add([deliver, stored, begin, range] { deliver(*stored, begin, range); },
               std::exchange(cost, 0));
      begin = range;
    }
    next.then([=, &read](Plan& later) {
      stored->values = stored->columns = nullptr;
      if (stop < read.rows.size()) add_rows(later, read, runs, stop);
    });
  });
}

}  // namespace

ColumnChoice::ColumnChoice(View<int64_t> chosen) : places{-1}, count(chosen.size) {
  require(count < INT32_MAX, "too many columns");
  for (int64_t place = 0; place < count; ++place) {
    const int64_t column = chosen[place];
    if (column < 0) continue;
    if (size_t(column) + 1 >= places.size()) places.resize(size_t(column) + 2, -1);
    require(std::exchange(places[size_t(column)], int32_t(place)) < 0, "a column is chosen twice");
  }
}

void add_sparse(Plan& plan, const SparseRead& read) {
  const auto then = [&read](Plan& next, const Runs& runs) {
    add_rows(next, read, std::make_shared<const Runs>(runs), 0);
  };
  find_runs(plan, *read.table, PerSample(read.arrays), PerSample(read.rows),
            int64_t(read.rows.size()), 0, false, then);
}

}  // namespace h5feed
