// Threads that work on tasks, oldest first. They start on demand, leave when they have been idle
// for a second, and never enter Python.
//
// A pool only helps. Whoever waits for some tasks works on them too, so they finish even if the
// pool has no thread at all.
#pragma once

#include <memory>
#include <system_error>

#include "runtime/tasks.h"

namespace h5feed {

// Starts a detached thread that gets no signals. Throws `std::system_error` if it cannot.
void start_thread(std::function<void()> body);

class Pool {
 public:
  Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  // Tells the threads to leave after their current task, and does not wait for them.
  ~Pool();

  // Lets up to `threads` threads work on the tasks. Those that have `begun` go before the others.
  // Returns false if the pool has no thread.
  bool submit(std::shared_ptr<Tasks> tasks, size_t threads, bool begun = false);

  // Runs the oldest task that has not started. Returns false if there is none.
  bool help();

 private:
  struct State;
  // The threads share it, so it outlives the pool.
  std::shared_ptr<State> state_;
};

}  // namespace h5feed
