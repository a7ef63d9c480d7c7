#include "runtime/tasks.h"

namespace h5feed {

bool Tasks::work() {
  std::unique_lock<std::mutex> lock(mutex_);
  if (next_ == tasks_.size()) return false;
  const size_t index = next_++;
  ++running_;
  if (index >= late_) idle_.wait(lock, [&] { return ended_ >= late_; });
  const bool useless = index >= late_ && error_;
  lock.unlock();
  std::exception_ptr error;
  const int64_t read_before = bytes_read;
  const auto started = std::chrono::steady_clock::now();
  try {
    if (!useless) tasks_[index]();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  publish_streamed();
  const auto ended = std::chrono::steady_clock::now();
  lock.lock();
  bytes_ += bytes_read - read_before;
  time_ += ended - started;
  if (error) {
    next_ = tasks_.size();
    if (!error_ || index < failed_) {
      error_ = std::move(error);
      failed_ = index;
    }
  }
  --running_;
  if (++ended_ == late_ || running_ == 0) idle_.notify_all();
  return true;
}

void Tasks::cancel() {
  std::lock_guard<std::mutex> lock(mutex_);
  next_ = tasks_.size();
}

bool Tasks::done() {
  std::lock_guard<std::mutex> lock(mutex_);
  return running_ == 0 && next_ == tasks_.size();
}

bool Tasks::idle(std::chrono::milliseconds timeout) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (running_ == 0 || timeout.count() == 0) return running_ == 0;
  return idle_.wait_for(lock, timeout, [&] { return running_ == 0; });
}

}  // namespace h5feed
