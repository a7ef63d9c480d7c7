// Turns requests into tasks that can run in any order, on any thread.
#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "convert/range.h"
#include "io/chunks.h"
#include "plan/selection.h"

namespace h5feed {

// Reads `count` records. Each is the same selection of one row, or of one whole array.
struct Request {
  const Table* table = nullptr;
  int64_t count = 0;
  View<int64_t> arrays;  // one for each record, or one for all
  View<int64_t> rows;    // one for each record, or null for whole arrays
  View<int64_t> places;  // each record's byte offset in `out`, or null to pack them
  Selection selection;
  Bytes out{};
};

using Task = std::function<void()>;

class Plan {
 public:
  // Throws if anything is out of bounds. The table and the output must outlive the tasks; the
  // rest of the request need not.
  void add(const Request& request);

  // Call once, after the last `add`. The plan must outlive the tasks.
  std::vector<Task> tasks();

  // Roughly the time that the tasks take, in bytes copied.
  int64_t cost() const { return cost_; }

 private:
  struct Work {
    const Table* table;
    Bytes out;
    int64_t request;
    std::vector<Range> from_file, from_memory;
    std::vector<std::pair<const Box*, const Form*>> fills;
    std::vector<int32_t> unread;  // arrays with bytes that come from no read of their file
  };
  class Planner;

  void add_range_tasks(Work& work, std::vector<Task>& tasks);
  void add_memory_tasks(Work& work, std::vector<Task>& tasks);
  void add_chunk_tasks(std::vector<Task>& tasks);

  std::deque<Work> works_;
  std::deque<Box> boxes_;
  Lists lists_;
  // One entry for each chunk, however many requests want it.
  std::vector<ChunkRead> chunks_;
  std::unordered_map<ChunkKey, size_t, ChunkKey::Hash> chunk_index_;
  int64_t cost_ = 0;
};

}  // namespace h5feed
