// Turns reads into tasks that can run in any order, on any thread.
#pragma once

#include <list>
#include <unordered_map>

#include "store/chunks.h"
#include "store/heap.h"
#include "plan/layout.h"
#include "plan/selection.h"
#include "runtime/tasks.h"

namespace h5feed {

// A selection for each of `count` samples, from the arrays of one table. Each sample is written in
// C order over the selection's axes, followed by the array axes that the selection leaves out.
struct Read {
  const Table* table = nullptr;
  int64_t count = 0;
  PerSample arrays;
  int64_t itemsize = 0;
  std::vector<AxisSelection> selection;
  std::vector<Cast> casts;
  PerSample places{-1};  // where each sample starts in the outputs; -1 puts them end to end
  PerSample scale_start;
};

// Finds variable-length values of a table's arrays, once a read has fetched their elements.
struct HeapLookup {
  const Table* table = nullptr;
  int64_t count = 0;
  PerSample arrays;
  const std::byte* elements = nullptr;
  int64_t unit = 0;  // the bytes for each step of a value's length
  int64_t *addresses = nullptr, *lengths = nullptr;

  void run(int64_t begin, int64_t end, int64_t read) const;
};

class Plan {
 public:
  // Throws if anything is out of bounds. The table and the casts' memory must outlive the tasks.
  // For its errors, each read has the next number, and so have the sources of its virtual arrays.
  void add(Read read);

  // It counts as a read. It runs after all that read files, as do the reads of sparse rows.
  void add(const HeapLookup& lookup);

  // Call once, after the last `add`. The plan must outlive the tasks.
  std::shared_ptr<Tasks> tasks();

  // Roughly the time that the tasks take, counted in bytes copied.
  int64_t cost() const { return cost_; }

  // Whether the tasks will mostly wait, because the storage has been slow.
  bool slow() const { return slow_; }

 private:
  // The ranges of samples that differ only in the row at which they start.
  struct Rows {
    Range first{};
    std::vector<int64_t> starts{};
    int64_t stride = 0;  // the bytes from one row to the next
    int64_t size = 0;    // the elements in a sample

    std::vector<Range> ranges(size_t begin, size_t end) const;
  };
  struct PlannedRead {
    const Table* table;
    int64_t number;
    std::vector<Cast> casts;
    std::list<Box> boxes{};
    Lists lists{};
    std::vector<Range> from_file{}, from_memory{};
    Rows rows{};
    std::vector<int32_t> unread{};  // arrays whose files no task would otherwise check for changes
    std::vector<int32_t>
        unchecked{};  // zip members that it reads whole, and whose CRC is unchecked
    HeapLookup lookup{};
  };
  class Planner;

  PlannedRead& new_read(const Table& table, const std::vector<Cast>& casts);

  void add_crc_tasks(PlannedRead& read, std::vector<Task>& tasks);
  void add_late_tasks(std::vector<Task>& tasks);

  std::list<PlannedRead> reads_;
  // One entry for each chunk, however many reads want it.
  std::vector<ChunkRead> chunks_;
  std::unordered_map<ChunkKey, size_t, ChunkKey::Hash> chunk_index_;
  int64_t cost_ = 0;
  bool slow_ = false;
};

}  // namespace h5feed
