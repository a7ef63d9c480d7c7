#include "runtime/fork.h"

#include <pthread.h>

namespace h5feed {
namespace {

std::atomic<uint64_t> forks{0};
std::mutex& lock = *new std::mutex;

[[maybe_unused]] const int registered =
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); },
                   [] {
                     forks.fetch_add(1, std::memory_order_relaxed);
                     lock.unlock();
                   });

}  // namespace

uint64_t generation() { return forks.load(std::memory_order_relaxed); }

std::mutex& fork_lock() { return lock; }

}  // namespace h5feed
