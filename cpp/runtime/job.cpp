#include "runtime/job.h"

namespace h5feed {

bool Job::work() {
  std::unique_lock<std::mutex> lock(mutex_);
  if (next_ == tasks_.size()) return false;
  const size_t index = next_++;
  ++running_;
  lock.unlock();
  std::exception_ptr error;
  try {
    tasks_[index]();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  if (error) {
    next_ = tasks_.size();
    if (!error_ || index < failed_) {
      error_ = std::move(error);
      failed_ = index;
    }
  }
  if (--running_ == 0) idle_.notify_all();
  return true;
}

bool Job::running() {
  std::lock_guard<std::mutex> lock(mutex_);
  return running_ != 0;
}

bool Job::wait(std::chrono::milliseconds timeout) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (running_ != 0 && !idle_.wait_for(lock, timeout, [&] { return running_ == 0; })) return false;
  if (error_) std::rethrow_exception(error_);
  return true;
}

void Job::cancel() {
  std::unique_lock<std::mutex> lock(mutex_);
  next_ = tasks_.size();
  idle_.wait(lock, [&] { return running_ == 0; });
}

}  // namespace h5feed
