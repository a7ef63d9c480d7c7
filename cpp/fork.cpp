#include "fork.h"

#include <pthread.h>

namespace h5feed {
namespace {

std::atomic<uint64_t> forks{0};
std::mutex* const locks = new std::mutex[2];

void lock_all() {
  locks[0].lock();
  locks[1].lock();
}

void unlock_all() {
  locks[1].unlock();
  locks[0].unlock();
}

void enter_child() {
  forks.fetch_add(1, std::memory_order_relaxed);
  unlock_all();
}

[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, enter_child);

}  // namespace

uint64_t generation() { return forks.load(std::memory_order_relaxed); }

std::mutex& fork_lock(ForkLock which) { return locks[static_cast<int>(which)]; }

}  // namespace h5feed
