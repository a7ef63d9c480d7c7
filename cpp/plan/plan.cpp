// Groups the planned ranges and chunks into tasks. planner.cpp finds them.
#include "plan/plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "plan/crc.h"
#include "store/ranges.h"

namespace h5feed {
namespace {

constexpr int64_t kFileCost = 8 << 10;
// A task prefetches its ranges together, so a longer one keeps the disk's queue deeper.
constexpr int64_t kColdTaskCost = 8 << 20;
// On slow storage, a task reads its chunks all at once. This is about 16 MiB of them.
constexpr int64_t kSlowChunkTaskCost = 256 << 20;

// Makes a task of each stretch of items that costs about `limit`, and returns the total cost.
template <class T, class Body>
int64_t add_tasks(std::vector<T>& items, int64_t limit, std::vector<Task>& tasks, Body body) {
  T *begin = items.data(), *const end = begin + items.size();
  int64_t total = 0, sum = 0;
  for (T* item = begin; item < end; ++item) {
    sum += item->cost() + (item == begin || item->file != item[-1].file ? kFileCost : 0);
    if (sum < limit && item + 1 < end) continue;
    tasks.push_back([body, begin, item] { body(begin, item + 1); });
    begin = item + 1;
    total += std::exchange(sum, 0);
  }
  return total;
}

template <class T, class Before>
void sort(std::vector<T>& items, Before before) {
  if (!std::is_sorted(items.begin(), items.end(), before)) {
    std::stable_sort(items.begin(), items.end(), before);
  }
}

// Moves the ranges of several reads of one table to the first, so that those which want the same
// bytes are in one task, and are read once.
void pool(const std::vector<std::vector<Range>*>& lists) {
  const size_t size = lists[0]->size();
  const auto as_long = [&](const std::vector<Range>* list) { return list->size() == size; };
  std::vector<Range> pooled;
  if (std::all_of(lists.begin(), lists.end(), as_long)) {  // their samples are in the same order
    pooled.reserve(size * lists.size());
    for (size_t i = 0; i < size; ++i) {
      for (const auto* list : lists) pooled.push_back((*list)[i]);
    }
  } else {
    for (const auto* list : lists) pooled.insert(pooled.end(), list->begin(), list->end());
    sort(pooled, [](const Range& a, const Range& b) {
      return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
    });
  }
  for (auto* list : lists) list->clear();
  *lists[0] = std::move(pooled);
}

}  // namespace

std::vector<Range> Plan::Rows::ranges(size_t begin, size_t end) const {
  std::vector<Range> result;
  result.reserve(end - begin);
  for (size_t i = begin; i < end; ++i) {
    append(result, first, (starts[i] - starts[0]) * stride, int64_t(i) * size, 0, first.file,
           first.array);
  }
  return result;
}

void Plan::add(Read read) {
  if (read.count == 0) return;
  const Table& table = *read.table;
  PerSample needs_python = read.casts.empty();
  if (!read.casts.empty() && !table.is_native()) {
    const auto of_array = [&](int64_t array) {
      require(array >= 0 && array < table.count(), "no such array");
      return table.encoding(table.array(array)).storage == Storage::fallback;
    };
    needs_python = PerSample::combine(of_array, read.arrays);
  }
  if (needs_python.is(0)) return add_native(read);
  if (needs_python.is(1)) return deferred_.push_back(std::move(read));
  for (const auto& group : groups(needs_python, read.count)) add(read.take(group.second));
}

void Plan::add_crc_tasks(const PlannedRead& read) {
  const Table& table = *read.table;
  const std::vector<int32_t>& arrays = read.unchecked;
  note(table.access(read.direct));
  int64_t sum = 0;
  for (size_t begin = 0, end = 1; end <= arrays.size(); ++end) {
    const int64_t* array = table.array(arrays[end - 1]);
    sum += kFileCost + block_size(table.encoding(array), array + kShape);
    if (sum < (slow_ ? kColdTaskCost : kTaskCost) && end < arrays.size()) continue;
    const View<int32_t> some{&arrays[begin], int64_t(end - begin)};
    add([&table, &read, some] { check_crcs(table, some, read.direct); }, std::exchange(sum, 0));
    begin = end;
  }
}

std::vector<Task> Plan::tasks() {
  if (reads_.size() > 1) {
    std::unordered_map<const Table*, std::vector<PlannedRead*>> by_table;
    for (PlannedRead& read : reads_) {
      if (!read.from_file.empty() || !read.rows.starts.empty())
        by_table[read.table].push_back(&read);
    }
    for (const auto& [table, reads] : by_table) {
      if (reads.size() == 1) continue;
      std::vector<std::vector<Range>*> lists;
      for (PlannedRead* read : reads) {
        const Rows rows = std::exchange(read->rows, {});
        if (!rows.starts.empty()) read->from_file = rows.ranges(0, rows.starts.size());
        lists.push_back(&read->from_file);
      }
      pool(lists);
    }
  }
  // Each file is opened and checked once for a run of its chunks or ranges. Only the samples of
  // virtual arrays go back and forth between files.
  const auto by_file = [](const auto& a, const auto& b) { return a.file < b.file; };
  std::vector<Task> tasks = std::move(tasks_);
  bool any_slow = false;
  for (const PlannedRead& read : reads_) {
    if (!read.table->files) continue;
    note(read.table->access(read.direct));
    any_slow |= is_remote_ || read.table->access(read.direct).slow();
  }
  sort(chunks_, [](const ChunkRead& a, const ChunkRead& b) {
    return std::tie(a.key.files, a.file) < std::tie(b.key.files, b.file);
  });
  cost_ += add_tasks(chunks_,
                     any_slow ? kSlowChunkTaskCost
                     : slow_  ? 16 * kTaskCost
                              : 4 * kTaskCost,
                     tasks, read_chunks);
  for (PlannedRead& read : reads_) {
    const Table& table = *read.table;
    if (!read.unchecked.empty()) {  // afterwards, so that it finds the bytes in the page cache
      then([&read](Plan& next) { next.add_crc_tasks(read); });
    }
    const int64_t limit = slow_ || table.warmth.cold() ? kColdTaskCost : kTaskCost;
    if (table.files && table.files->count() > 1) sort(read.from_file, by_file);
    cost_ += add_tasks(read.from_file, limit, tasks, [&](Range* begin, Range* end) {
      read_ranges(table.access(read.direct), begin, end, table.id);
    });
    if (const size_t count = read.rows.starts.size()) {
      const int64_t each = read.rows.first.cost();
      const auto step = size_t((limit + each - 1) / each);
      cost_ += each * int64_t(count);
      for (size_t begin = 0; begin < count; begin += step) {
        tasks.push_back([&, begin, end = std::min(begin + step, count)] {
          std::vector<Range> ranges = read.rows.ranges(begin, end);
          read_ranges(table.access(read.direct), ranges.data(), ranges.data() + ranges.size(),
                      table.id);
        });
      }
    }
    cost_ += add_tasks(read.from_memory, kTaskCost, tasks, [&](Range* range, Range* end) {
      for (; range < end; ++range) range->deliver(table.memory.data + range->offset);
    });
    if (read.unread.empty()) continue;
    tasks.push_back([&] {
      std::vector<Site> sites;
      for (const int32_t array : read.unread) {
        const int64_t file = table.array(array)[kFile];
        if (sites.empty() || sites.back().file != file) sites.push_back({file, array, table.id});
      }
      check_all(table.access(false), sites);
    });
  }
  return tasks;
}

}  // namespace h5feed
