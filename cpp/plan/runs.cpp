#include "plan/runs.h"

#include <utility>

#include "convert/numbers.h"
#include "runtime/error.h"
#include "store/heap.h"

namespace h5feed {
namespace {

constexpr int64_t kLookupCost = 4 << 10;
constexpr Type kInteger{'i', 8}, kHeapElement{'V', HeapObject::kStoredSize};

struct HeapLookup {
  const Table& table;
  bool direct;
  PerSample arrays;
  const std::byte* elements;
  int64_t unit;
  Runs runs;

  void run(int64_t begin, int64_t end) {
    std::vector<HeapObject> objects(size_t(end - begin));
    std::vector<std::pair<HeapObject*, Site>> in_files;  // one in memory has its address already
    for (int64_t i = begin; i < end; ++i) {
      const int64_t* array = table.array(arrays[i]);
      HeapObject& object = objects[size_t(i - begin)] =
          HeapObject::parse(elements + i * HeapObject::kStoredSize);
      object.address += table.encoding(array).heap_base;
      if (object.length && table.encoding(array).storage != Storage::memory) {
        in_files.emplace_back(&object, Site{array[kFile], arrays[i], table.id});
      }
    }
    locate_all(table.access(direct), std::move(in_files), unit);
    for (int64_t i = begin; i < end; ++i) {
      runs.starts[size_t(i)] = objects[size_t(i - begin)].address,
      runs.lengths[size_t(i)] = objects[size_t(i - begin)].length;
    }
  }
};

void require_arrays(const Table& table, const PerSample& arrays, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    require(arrays[i] >= 0 && arrays[i] < table.count(), "no such array");
  }
}

[[noreturn]] void bad_offsets(const Table& table, int64_t array, int64_t row, int64_t start,
                              int64_t stop, int64_t limit) {
  using std::to_string;
  ReadError error(Fault::invalid,
                  "says that row " + to_string(row) + " runs from " + to_string(start) + " to " +
                      to_string(stop) + ", but offsets must never fall, and must lie from 0 to " +
                      to_string(limit) +
                      ", the number of values. Check that this array holds the offsets, or write "
                      "the file again.");
  error.site = {-1, table.source(array, 1), table.sources->id};
  throw error;
}

}  // namespace

Buffer read_runs(Plan& plan, const Table& table, const PerSample& arrays, const PerSample& starts,
                 const PerSample& lengths, int64_t count, Type type, bool direct) {
  Read read{&table, count, arrays, 0, {}, {Cast{}}, -1, 0, nullptr, Read::kOwn, nullptr};
  read.direct = direct;
  AxisSelection& axis = read.selection.emplace_back();
  axis.axes = {0}, axis.length = lengths, axis.start = starts;
  int64_t total = times(count, lengths[0]);
  if (lengths.varies()) {
    total = 0;
    const auto place = [&](int64_t i) {
      return std::exchange(total, times(total + lengths[i], 1));
    };
    read.places = PerSample::of(count, place);
  }
  const Buffer buffer = read.own = take_buffer(times(total, type.size));
  Cast& shared = read.casts[0];
  shared.to = type, shared.out = buffer.get(), shared.pitch = type.size, shared.length = total;

  const auto add = [&](Read some, const Encoding& encoding) {
    Cast& cast = some.casts[0];
    cast.from = type == kHeapElement ? type : encoding.type;
    cast.swapped = encoding.swapped, cast.unpacked = encoding.unpacked;
    cast.raw = cast.from == type && !cast.swapped && !cast.unpacked.size;
    some.itemsize = cast.from.size;
    plan.add(std::move(some));
  };
  const auto encoding_of = [&](int64_t array) { return table.array(array)[kEncoding]; };
  const PerSample encodings = PerSample::combine(encoding_of, arrays);
  if (!encodings.varies()) {
    add(std::move(read), table.encodings[size_t(encodings[0])]);
    return buffer;
  }
  for (const auto& [number, samples] : groups(encodings, count)) {
    add(read.take(samples), table.encodings[size_t(number)]);
  }
  return buffer;
}

void find_values(Plan& plan, const Table& table, const PerSample& arrays, const std::byte* elements,
                 int64_t count, int64_t unit, bool direct, WithRuns then) {
  require(table.files != nullptr, "the table has no files");
  require_arrays(table, arrays, count);
  const Numbers zeros(size_t(count), 0);
  const auto lookup = std::make_shared<HeapLookup>(
      HeapLookup{table, direct, arrays, elements, unit, {zeros, zeros}});
  for (int64_t begin = 0; begin < count; begin += kTaskCost / kLookupCost) {
    const int64_t end = std::min(begin + kTaskCost / kLookupCost, count);
    plan.add([lookup, begin, end] { lookup->run(begin, end); }, (end - begin) * kLookupCost);
  }
  plan.note(table.access(direct));
  plan.then([lookup, then = std::move(then)](Plan& next) { then(next, lookup->runs); });
}

void find_runs(Plan& plan, const Table& table, const PerSample& arrays, const PerSample& rows,
               int64_t count, int64_t unit, bool direct, WithRuns then) {
  if (count == 0) return then(plan, {});
  require_arrays(table, arrays, count);
  const RowBounds bounds = table.encoding(table.array(arrays[0])).row_bounds;
  for (int64_t i = 0; i < count; ++i) {
    require(table.encoding(table.array(arrays[i])).row_bounds == bounds, "the rows differ in kind");
  }
  if (bounds == RowBounds::heap) {
    const Buffer elements = read_runs(plan, table, arrays, rows, 1, count, kHeapElement);
    return plan.then([=, &table](Plan& next) {
      find_values(next, table, arrays, elements.get(), count, unit, direct, then);
    });
  }

  const auto fetch = [&](int64_t nth, const PerSample& at, int64_t length) {
    const auto source = [&](int64_t array) { return table.source(array, nth); };
    return read_runs(plan, *table.sources, PerSample::combine(source, arrays), at, length, count,
                     kInteger);
  };
  const auto row_before = [](int64_t row) { return std::max<int64_t>(row - 1, 0); };
  const bool in_pairs = bounds == RowBounds::offsets, by_ends = bounds == RowBounds::ends;
  const Buffer starts =
      fetch(1, by_ends ? PerSample::combine(row_before, rows) : rows, 1 + in_pairs);
  const Buffer stops = in_pairs ? starts : fetch(by_ends ? 1 : 2, rows, 1);
  plan.then([=, &table](Plan& next) {
    Runs runs;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = 8 * (in_pairs ? 2 * i : i);
      const int64_t start = by_ends && rows[i] == 0 ? 0 : load<int64_t>(starts.get() + at);
      const int64_t stop = load<int64_t>(stops.get() + at + 8 * in_pairs);
      const int64_t limit = table.sources->array(table.source(arrays[i], 0))[kShape];
      if (start < 0 || stop < start || stop > limit)
        bad_offsets(table, arrays[i], rows[i], start, stop, limit);
      runs.starts.push_back(start), runs.lengths.push_back(stop - start);
    }
    then(next, runs);
  });
}

}  // namespace h5feed
