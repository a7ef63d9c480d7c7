// Groups the planned ranges and chunks into tasks. planner.cpp has `Plan::add`.
#include "plan/plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "store/ranges.h"
#include "plan/crc.h"
#include "runtime/overlap.h"

namespace h5feed {
namespace {

// Costs are counted in bytes copied.
constexpr int64_t kFileCost = 8 << 10;
constexpr int64_t kLookupCost = 4 << 10;
constexpr int64_t kTaskCost = 1 << 20;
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

Plan::PlannedRead& Plan::new_read(const Table& table, const std::vector<Cast>& casts) {
  return reads_.emplace_back(PlannedRead{&table, int64_t(reads_.size()), casts});
}

void HeapLookup::run(int64_t begin, int64_t end, int64_t read) const {
  // Calls `visit` on a value, if it lies in a file. One in memory has its address already.
  const auto with_value = [&](int64_t i, auto visit) {
    const int64_t* array = table->array(arrays[i]);
    const Encoding& encoding = table->encoding(array);
    HeapObject object = HeapObject::parse(elements + i * HeapObject::kStoredSize);
    object.address += encoding.heap_base;
    try {
      if (object.length && encoding.storage != Storage::memory) visit(array[kFile], object);
    } catch (ReadError& error) {
      error.site = {array[kFile], arrays[i], read};
      throw;
    }
    addresses[i] = object.address, lengths[i] = object.length;
  };
  Files& files = *table->files;
  Warmth& warmth = table->warmth;
  const auto find = [&](int64_t file, HeapObject& object) {
    locate(files, file, object, times(object.length, unit), warmth);
  };
  for (int64_t i = begin; i < end && warmth.cold() && !files.slow(warmth); ++i) {
    with_value(i, [&](int64_t file, HeapObject& object) { prefetch(files, file, object); });
  }
  std::vector<int64_t> late;
  for (int64_t i = begin; i < end; ++i) {
    with_value(i, [&](int64_t file, HeapObject& object) {
      files.slow(warmth) && !is_known(files, file, object) ? late.push_back(i) : find(file, object);
    });
  }
  if (late.empty()) return;
  overlap(late.size(), files.depth(warmth), [&](size_t i) { with_value(late[i], find); });
}

void Plan::add(const HeapLookup& lookup) {
  require(lookup.table->files != nullptr, "the table has no files");
  for (int64_t i = 0; i < lookup.count; ++i) {
    require(lookup.arrays[i] >= 0 && lookup.arrays[i] < lookup.table->count(), "no such array");
  }
  new_read(*lookup.table, {}).lookup = lookup;
}

void Plan::add_crc_tasks(PlannedRead& read, std::vector<Task>& tasks) {
  const Table& table = *read.table;
  const std::vector<int32_t>& arrays = read.unchecked;
  const auto check = [&](size_t i) {
    if (!table.awaits_crc(arrays[i])) return;  // another batch has read it in the meantime
    check_crc(table, {table.array(arrays[i])[kFile], arrays[i], read.number});
  };
  int64_t sum = 0;
  for (size_t begin = 0, end = 1; end <= arrays.size(); ++end) {
    const int64_t* array = table.array(arrays[end - 1]);
    sum += kLookupCost + block_size(table.encoding(array), array + kShape);
    if (sum < (slow_ ? kColdTaskCost : kTaskCost) && end < arrays.size()) continue;
    tasks.push_back([&table, check, begin, end] {
      if (table.files->slow(table.warmth)) {
        overlap(end - begin, table.files->depth(table.warmth), [&](size_t i) { check(begin + i); });
      } else {
        for (size_t i = begin; i < end; ++i) check(i);
      }
    });
    cost_ += std::exchange(sum, 0);
    begin = end;
  }
}

void Plan::add_late_tasks(std::vector<Task>& tasks) {
  for (PlannedRead& read : reads_) {
    add_crc_tasks(read, tasks);  // late, so that they find their bytes in the page cache
    cost_ += read.lookup.count * kLookupCost;
    for (int64_t begin = 0; begin < read.lookup.count; begin += kTaskCost / kLookupCost) {
      const int64_t end = std::min(begin + kTaskCost / kLookupCost, read.lookup.count);
      tasks.push_back([&read, begin, end] { read.lookup.run(begin, end, read.number); });
    }
    if (!read.table->sparse.offsets.size) continue;
    cost_ += add_tasks(read.from_memory, kTaskCost, tasks, [&read](Range* begin, Range* end) {
      read.table->sparse.deliver(begin, end, read.number);
    });
  }
}

std::shared_ptr<Tasks> Plan::tasks() {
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
  std::vector<Task> tasks;
  slow_ = std::any_of(reads_.begin(), reads_.end(), [](const PlannedRead& read) {
    return read.table->files && read.table->files->slow(read.table->warmth);
  });
  sort(chunks_, by_file);
  cost_ = add_tasks(chunks_, slow_ ? kSlowChunkTaskCost : 4 * kTaskCost, tasks, read_chunks);
  for (PlannedRead& read : reads_) {
    const Table& table = *read.table;
    if (table.sparse.offsets.size) continue;
    const int64_t limit = slow_ || table.warmth.cold() ? kColdTaskCost : kTaskCost;
    if (table.files && table.files->count() > 1) sort(read.from_file, by_file);
    cost_ += add_tasks(read.from_file, limit, tasks, [&](Range* begin, Range* end) {
      read_ranges(*table.files, begin, end, table.warmth, read.number);
    });
    if (const size_t count = read.rows.starts.size()) {
      const int64_t each = read.rows.first.cost();
      const auto step = size_t((limit + each - 1) / each);
      cost_ += each * int64_t(count);
      for (size_t begin = 0; begin < count; begin += step) {
        tasks.push_back([&, begin, end = std::min(begin + step, count)] {
          std::vector<Range> ranges = read.rows.ranges(begin, end);
          read_ranges(*table.files, ranges.data(), ranges.data() + ranges.size(), table.warmth,
                      read.number);
        });
      }
    }
    cost_ += add_tasks(read.from_memory, kTaskCost, tasks, [&](Range* range, Range* end) {
      for (; range < end; ++range) range->deliver(table.memory.data + range->offset);
    });
    if (read.unread.empty()) continue;
    tasks.push_back([&] {
      std::vector<Site> late;
      int32_t checked = -1;
      for (const int32_t array : read.unread) {
        const auto file = int32_t(table.array(array)[kFile]);
        if (std::exchange(checked, file) == file) continue;
        const Site site{file, array, read.number};
        table.files->slow(table.warmth) ? late.push_back(site) : read_one(*table.files, site);
      }
      if (late.empty()) return;
      overlap(late.size(), table.files->depth(table.warmth),
              [&](size_t i) { read_one(*table.files, late[i]); });
    });
  }
  const size_t early = tasks.size();
  add_late_tasks(tasks);
  return std::make_shared<Tasks>(std::move(tasks), early);
}

}  // namespace h5feed
