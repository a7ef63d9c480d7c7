// Tasks that are waited for together. Any number of threads may work on one job.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace h5feed {

class Job {
 public:
  explicit Job(std::vector<std::function<void()>> tasks) : tasks_(std::move(tasks)) {}

  size_t size() const { return tasks_.size(); }

  // Runs one task. Returns false if none was left to start.
  bool work();

  // Whether any task is in progress.
  bool running();

  // Waits for the tasks in progress, once `work` has returned false. Returns false on timeout, and
  // throws the error of the first task that failed.
  bool wait(std::chrono::milliseconds timeout);

  // Drops the tasks that have not started, and waits for the rest.
  void cancel();

 private:
  const std::vector<std::function<void()>> tasks_;
  std::mutex mutex_;
  std::condition_variable idle_;
  size_t next_ = 0;
  size_t running_ = 0;
  size_t failed_ = 0;
  std::exception_ptr error_;
};

}  // namespace h5feed
