// Threads that work on jobs, oldest job first. They start on demand and leave when idle.
//
// A pool only helps: whoever waits for a job works on it too, so a job finishes even if the pool
// has no thread at all.
#pragma once

#include <atomic>
#include <memory>

#include "runtime/job.h"

namespace h5feed {

class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Lets up to `threads` threads work on the job.
  void submit(std::shared_ptr<Job> job, size_t threads);

  // Runs one task of the oldest job that has any left. Returns false if none has.
  bool help();

  // Joins the threads. They leave queued jobs to their waiters.
  void close();

  // Stops every pool in the process from starting tasks, for good, and waits for those running.
  static void stop_all();

 private:
  struct State;
  State& state();

  std::atomic<State*> state_{nullptr};
};

}  // namespace h5feed
