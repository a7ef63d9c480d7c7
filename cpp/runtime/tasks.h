// Tasks that are waited for together. Any number of threads may work on them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/checkpoint.h"

namespace h5feed {

using Task = std::function<void()>;

// What was taken from files.
struct Traffic {
  int64_t bytes = 0;
  int64_t direct_bytes = 0;  // those among them that went past the page cache
  int64_t requests = 0;      // to servers
  int64_t retries = 0;       // those among them that repeated one

  Traffic operator+(const Traffic& b) const {
    return {bytes + b.bytes, direct_bytes + b.direct_bytes, requests + b.requests,
            retries + b.retries};
  }
  Traffic operator-(const Traffic& b) const {
    return {bytes - b.bytes, direct_bytes - b.direct_bytes, requests - b.requests,
            retries - b.retries};
  }
};

// Of this thread so far.
inline thread_local Traffic traffic;

// Lets other threads and processes see this thread's stores that went past the CPU's cache.
inline void publish_streamed() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

// What some tasks took. The seconds are those of all threads together.
struct Cost {
  Traffic traffic;
  double seconds = 0, planning_seconds = 0;
};

// The tasks may come in rounds, where one round's values say what the next must read.
class Tasks : public std::enable_shared_from_this<Tasks> {
 public:
  // Its methods are called by the thread that ends a round, while no task is running.
  struct Rounds {
    // The tasks of the next round, or none if that was the last.
    virtual std::vector<Task> plan_round() = 0;
    // Invites other threads to work on that round. Returns whether any will.
    virtual bool share_round(std::shared_ptr<Tasks> tasks) = 0;
    // Whether the round is so short that the thread that planned it should simply do it.
    virtual bool is_short() const = 0;

    // Whether it waits for a server. Python's threads then leave it to the others, so that they can
    // be interrupted without harm to it.
    virtual bool is_remote() const = 0;

   protected:
    ~Rounds() = default;
  };

  explicit Tasks(std::vector<Task> tasks) : tasks_(std::move(tasks)) {}
  // Planning the first round is the first task. `rounds` must last until the tasks are `done`.
  explicit Tasks(Rounds& rounds) : rounds_(&rounds) {}

  // How many threads could start on them now, and whether this one may.
  size_t waiting();
  bool startable();
  // Runs one task. Returns false if none could be started.
  bool work();
  // Drops the tasks that have not started, and all later rounds. The others end at a checkpoint.
  void cancel();
  // Whether no task is in progress or still to come. It waits for so long, unless there is one to
  // start.
  bool done(std::chrono::milliseconds timeout = {});
  // Throws the error of the first task that failed, if any did. Call these two once it is done.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }
  const Cost& cost() const { return cost_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool can_plan() const { return rounds_ && running_ == 0 && next_ == tasks_.size(); }
  bool has_task() const { return next_ < tasks_.size() && !(is_left_to_pool_ && visit_python); }
  // Runs `body` without the lock, and returns its seconds. An error ends all the tasks.
  template <class Body>
  double run(Lock& lock, size_t index, const Body& body);
  void plan(Lock& lock);

  std::vector<Task> tasks_;
  Rounds* rounds_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t next_ = 0, running_ = 0, failed_ = 0;
  bool is_left_to_pool_ = false;
  std::atomic<bool> is_cancelled_{false};
  Cost cost_;
  std::exception_ptr error_;
};

}  // namespace h5feed
