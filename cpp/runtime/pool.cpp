#include "runtime/pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <deque>
#include <system_error>
#include <thread>

#include "runtime/fork.h"

namespace h5feed {
namespace {

constexpr auto kIdleLimit = std::chrono::seconds(1);

// Threads inherit the mask, so signals go to a thread that can act on them.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace

void start_thread(std::function<void()> body) {
  const BlockedSignals blocked;
  std::thread(std::move(body)).detach();
}

struct Pool::State {
  const uint64_t born = generation();
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::shared_ptr<Tasks>> queue;
  size_t threads = 0, busy = 0;
  bool closed = false;

  // Call it with the lock held. It releases the lock while the task runs.
  bool run_one(std::unique_lock<std::mutex>& lock) {
    while (!queue.empty()) {
      const std::shared_ptr<Tasks> tasks = queue.front();
      lock.unlock();
      const bool worked = tasks->work();
      lock.lock();
      if (worked) return true;
      // Another thread may have planned a further round meanwhile, and put it first.
      if (!queue.empty() && queue.front() == tasks && !tasks->startable()) queue.pop_front();
    }
    return false;
  }

  void serve() {
    std::unique_lock<std::mutex> lock(mutex);
    while (wake.wait_for(lock, kIdleLimit, [&] { return closed || !queue.empty(); }) && !closed) {
      ++busy;
      run_one(lock);
      --busy;
    }
    --threads;
  }
};

Pool::Pool() : state_(std::make_shared<State>()) {}

Pool::~Pool() {
  // A forked child leaks the state, because a thread that it lacks may have held the lock.
  if (state_->born != generation()) {
    new std::shared_ptr<State>(std::move(state_));
    return;
  }
  std::lock_guard<std::mutex> lock(state_->mutex);
  state_->closed = true;
  state_->wake.notify_all();
}

bool Pool::submit(std::shared_ptr<Tasks> tasks, size_t threads, bool begun) {
  if (state_->born != generation()) return false;
  const size_t wanted = std::min(threads, tasks->waiting());
  {
    std::lock_guard<std::mutex> lock(state_->mutex);
    try {
      for (; state_->threads < std::min(threads, wanted + state_->busy + state_->queue.size());
           ++state_->threads) {
        start_thread([state = state_] { state->serve(); });
      }
    } catch (const std::system_error&) {  // the process may have no more threads, so use fewer
    }
    auto& queue = state_->queue;
    if (state_->threads == 0) return false;
    queue.insert(begun ? queue.begin() : queue.end(), std::move(tasks));
  }
  for (size_t i = 0; i < wanted; ++i) state_->wake.notify_one();
  return true;
}

bool Pool::help() {
  std::unique_lock<std::mutex> lock(state_->mutex);
  return state_->run_one(lock);
}

}  // namespace h5feed
