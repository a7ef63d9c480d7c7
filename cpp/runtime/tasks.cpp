#include "runtime/tasks.h"

#include <stdexcept>

namespace h5feed {

template <class Body>
double Tasks::run(Lock& lock, size_t index, const Body& body) {
  ++running_;
  lock.unlock();
  std::exception_ptr error;
  bool was_cancelled = false;
  const Traffic before = traffic;
  const auto started = std::chrono::steady_clock::now();
  try {
    const Setting<const std::atomic<bool>*> watching(cancelled, &is_cancelled_);
    body();
  } catch (const Cancelled&) {
    error = std::current_exception(), was_cancelled = true;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  publish_streamed();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
  lock.lock();
  --running_;
  cost_.traffic = cost_.traffic + (traffic - before);
  if (error) {
    next_ = tasks_.size(), rounds_ = nullptr;
    // An error ends the other tasks' waits, and what they throw then says nothing.
    if (!error_ || (index < failed_ && !was_cancelled)) error_ = std::move(error), failed_ = index;
    is_cancelled_ = true;
  }
  return took.count();
}

void Tasks::plan(Lock& lock) {
  Rounds& rounds = *rounds_;
  std::vector<Task> round;
  const double seconds = run(lock, 0, [&] { round = rounds.plan_round(); });
  cost_.planning_seconds += seconds;
  if (round.empty()) rounds_ = nullptr;
  if (!rounds_) return;
  if (rounds.is_short()) {
    const double working = run(lock, 0, [&] {
      for (const Task& task : round) task();
    });
    cost_.seconds += working;
    return;
  }
  tasks_ = std::move(round), next_ = 0, is_left_to_pool_ = rounds.is_remote();
  changed_.notify_all();
  bool is_shared = false;
  run(lock, 0, [&] { is_shared = rounds.share_round(shared_from_this()); });
  is_left_to_pool_ &= is_shared;
}

bool Tasks::work() {
  Lock lock(mutex_);
  if (has_task()) {
    const size_t index = next_++;
    const double seconds = run(lock, index, tasks_[index]);
    cost_.seconds += seconds;
  } else if (!can_plan()) {
    return false;
  }
  while (can_plan()) plan(lock);
  if (running_ == 0) changed_.notify_all();
  return true;
}

bool Tasks::startable() {
  const Lock lock(mutex_);
  return has_task() || can_plan();
}

size_t Tasks::waiting() {
  const Lock lock(mutex_);
  return tasks_.size() - next_ + can_plan();
}

void Tasks::cancel() {
  const Lock lock(mutex_);
  if (!error_ && (rounds_ || next_ < tasks_.size())) {
    error_ = std::make_exception_ptr(Cancelled());
  }
  is_cancelled_ = true;
  next_ = tasks_.size(), rounds_ = nullptr;
}

bool Tasks::done(std::chrono::milliseconds timeout) {
  Lock lock(mutex_);
  const auto is_waiting_over = [&] {
    return (running_ == 0 && next_ == tasks_.size()) || has_task();
  };
  if (timeout.count()) changed_.wait_for(lock, timeout, is_waiting_over);
  return running_ == 0 && next_ == tasks_.size() && !rounds_;
}

}  // namespace h5feed
