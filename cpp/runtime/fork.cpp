#include "runtime/fork.h"

#include <pthread.h>

#include <chrono>
#include <new>
#include <thread>

namespace h5feed {
namespace {

std::atomic<uint64_t> forks{0};
std::mutex* const locks = new std::mutex[2];

std::mutex& descriptors = locks[static_cast<int>(ForkLock::descriptors)];
std::mutex& interpreter = locks[static_cast<int>(ForkLock::interpreter)];
bool holds_interpreter = false;  // guarded by `descriptors`

// Whoever has `interpreter` is inside Python, and may be waiting for the very thread that forks:
// under tracemalloc, it needs the GIL. It then holds nothing that the child wants, so give up.
void lock_all() {
  descriptors.lock();
  for (int tries = 0; !(holds_interpreter = interpreter.try_lock()) && tries < 500; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void unlock_all() {
  if (holds_interpreter) interpreter.unlock();
  descriptors.unlock();
}

void enter_child() {
  forks.fetch_add(1, std::memory_order_relaxed);
  if (!holds_interpreter) new (&interpreter) std::mutex;
  unlock_all();
}

[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, enter_child);

}  // namespace

uint64_t generation() { return forks.load(std::memory_order_relaxed); }

std::mutex& fork_lock(ForkLock which) { return locks[static_cast<int>(which)]; }

}  // namespace h5feed
