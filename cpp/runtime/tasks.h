// Tasks that are waited for together. Any number of threads may work on them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace h5feed {

using Task = std::function<void()>;

// The bytes that this thread has taken from files, by system calls or from a mapping.
inline thread_local int64_t bytes_read = 0;

// Lets other threads and processes see this thread's stores that went past the CPU's cache.
inline void publish_streamed() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

class Tasks {
 public:
  // The tasks from number `late` on use what the others read, and so wait for those to end.
  Tasks(std::vector<Task> tasks, size_t late) : tasks_(std::move(tasks)), late_(late) {}

  size_t size() const { return tasks_.size(); }

  // Runs one task. Returns false if none was left to start.
  bool work();

  // Drops the tasks that have not started.
  void cancel();

  // Waits until no task is in progress. Returns false if the time runs out first.
  bool idle(std::chrono::milliseconds timeout = {});

  // Whether no task is in progress or left to start.
  bool done();

  // Throws the error of the first task that failed, if any did. Call it once all have ended.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // The bytes that the tasks took from files, and their seconds. Call it once all have ended.
  std::pair<int64_t, double> cost() const { return {bytes_, time_.count()}; }

 private:
  const std::vector<Task> tasks_;
  const size_t late_;
  std::mutex mutex_;
  std::condition_variable idle_;
  size_t next_ = 0;
  size_t running_ = 0, ended_ = 0;
  size_t failed_ = 0;
  int64_t bytes_ = 0;
  std::chrono::duration<double> time_{};
  std::exception_ptr error_;
};

}  // namespace h5feed
