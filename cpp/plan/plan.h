// Turns the reads of one round into tasks that can run in any order, on any thread.
#pragma once

#include <list>
#include <unordered_map>

#include "plan/read.h"
#include "runtime/tasks.h"
#include "store/chunks.h"

namespace h5feed {

// Costs are counted in bytes copied.
constexpr int64_t kTaskCost = 1 << 20;

// The ranges that a read takes from dense rows of sparse arrays.
struct SparseRead {
  const Table* table = nullptr;
  const ColumnChoice* columns = nullptr;
  bool direct = false;
  Numbers arrays{}, rows{};
  std::vector<Range> ranges{};  // the `array` of each is the number of its row among those above
};

// How long reads wait, which decides how many should be in flight.
enum class Pace { quick, slow, remote };

class Plan {
 public:
  using Then = std::function<void(Plan& next)>;

  // `misfit` is set when a value does not fit the type that it is cast to.
  explicit Plan(std::atomic<bool>& misfit) : misfit_(misfit) {}

  // Throws if anything is out of bounds. The table and the casts' memory must outlive the tasks.
  void add(Read read);
  void add(Task task, int64_t cost) { tasks_.push_back(std::move(task)), cost_ += cost; }
  // Has `then` add to the next round, once all of this one has ended. It is kept, and so is what
  // it has captured, until the last round has ended.
  void then(Then then) { following_.push_back(std::move(then)); }

  // Notes how some of its tasks will read.
  void note(const Access& access) {
    slow_ |= access.waits(), cold_ |= access.warmth.cold();
    is_remote_ |= access.store.is_remote();
  }

  std::atomic<bool>& misfit() const { return misfit_; }

  // Call once, after the last `add`. The plan must outlive the tasks.
  std::vector<Task> tasks();
  // The reads that Python has to do before the next round.
  std::vector<Read>& deferred() { return deferred_; }
  const std::vector<Then>& following() const { return following_; }
  // Roughly the time that the tasks take.
  int64_t cost() const { return cost_; }
  // Whether the tasks will mostly wait, because the storage has been slow or the reads are direct.
  bool slow() const { return slow_; }
  Pace pace() const { return is_remote_ ? Pace::remote : slow_ ? Pace::slow : Pace::quick; }
  // Whether they may wait at all, because some bytes have not been in the page cache.
  bool may_wait() const { return slow_ || cold_; }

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
    bool direct;
    std::vector<Cast> casts;
    std::list<Box> boxes{};
    Lists lists{};
    std::vector<Range> from_file{}, from_memory{};
    Rows rows{};
    SparseRead sparse{};
    std::vector<int32_t> unread{};  // arrays whose files no task would otherwise check for changes
    // Zip members that it reads whole, and whose CRC is unchecked.
    std::vector<int32_t> unchecked{};
  };
  class Planner;

  void add_native(Read& read);
  void add_crc_tasks(const PlannedRead& read);

  std::atomic<bool>& misfit_;
  std::list<PlannedRead> reads_;
  // One entry for each chunk, however many reads want it.
  std::vector<ChunkRead> chunks_;
  std::unordered_map<ChunkKey, size_t, ChunkKey::Hash> chunk_index_;
  std::vector<Task> tasks_;
  std::vector<Read> deferred_;
  std::vector<Then> following_;
  int64_t cost_ = 0;
  bool slow_ = false, cold_ = false, is_remote_ = false;
};

}  // namespace h5feed
