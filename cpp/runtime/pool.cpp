#include "runtime/pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <deque>
#include <list>
#include <system_error>
#include <thread>

#include "runtime/fork.h"

namespace h5feed {
namespace {

constexpr auto kIdleLimit = std::chrono::seconds(1);

struct Activity {
  std::atomic<bool> stopped{false};
  std::atomic<int> working{0};
};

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

struct Pool::State {
  struct Worker {
    std::thread thread;
    bool left = false;
  };

  const uint64_t born = generation();
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::shared_ptr<Job>> jobs;
  std::list<Worker> workers;
  std::atomic<bool> closed{false};

  void run(Worker& self) {
    Activity& activity = process_local<Activity>();
    std::unique_lock<std::mutex> lock(mutex);
    while (wake.wait_for(lock, kIdleLimit, [&] { return closed || !jobs.empty(); }) && !closed) {
      const std::shared_ptr<Job> job = jobs.front();
      lock.unlock();
      ++activity.working;
      while (!closed && !activity.stopped && job->work()) {
      }
      --activity.working;
      lock.lock();
      if (!jobs.empty() && jobs.front() == job) jobs.pop_front();
    }
    self.left = true;
  }

  void grow(size_t wanted) {
    workers.remove_if([](Worker& worker) {
      if (worker.left) worker.thread.join();
      return worker.left;
    });
    while (workers.size() < wanted) {
      const BlockedSignals blocked;
      Worker& worker = workers.emplace_back();
      try {
        worker.thread = std::thread([this, &worker] { run(worker); });
      } catch (const std::system_error&) {  // at the limit on threads: make do with fewer
        workers.pop_back();
        return;
      }
    }
  }
};

// A child abandons the state that it inherited, as `process_local` does.
Pool::State& Pool::state() {
  State* state = state_.load();
  while (state == nullptr || state->born != generation()) {
    auto fresh = std::make_unique<State>();
    if (state_.compare_exchange_strong(state, fresh.get())) return *fresh.release();
  }
  return *state;
}

Pool::~Pool() {
  close();
  delete &state();
}

void Pool::submit(std::shared_ptr<Job> job, size_t threads) {
  State& pool = state();
  const size_t tasks = job->size();
  {
    std::lock_guard<std::mutex> lock(pool.mutex);
    if (pool.closed) return;
    pool.grow(std::min(threads, tasks + pool.jobs.size()));
    if (pool.workers.empty()) return;
    pool.jobs.push_back(std::move(job));
  }
  for (size_t i = 0; i < std::min(threads, tasks); ++i) pool.wake.notify_one();
}

bool Pool::help() {
  State& pool = state();
  std::unique_lock<std::mutex> lock(pool.mutex);
  while (!pool.jobs.empty()) {
    const std::shared_ptr<Job> job = pool.jobs.front();
    lock.unlock();
    if (job->work()) return true;
    lock.lock();
    if (!pool.jobs.empty() && pool.jobs.front() == job) pool.jobs.pop_front();
  }
  return false;
}

void Pool::close() {
  State& pool = state();
  std::list<State::Worker> workers;
  {
    std::lock_guard<std::mutex> lock(pool.mutex);
    pool.closed = true;
    pool.jobs.clear();
    workers.swap(pool.workers);
  }
  pool.wake.notify_all();
  for (State::Worker& worker : workers) worker.thread.join();
}

void Pool::stop_all() {
  Activity& activity = process_local<Activity>();
  activity.stopped = true;
  while (activity.working != 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace h5feed
