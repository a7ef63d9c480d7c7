#include "runtime/fork.h"

#include <pthread.h>

namespace h5feed {
namespace {

std::atomic<uint64_t> forks{0}, forked{0};
std::mutex& lock = *new std::mutex;

[[maybe_unused]] const int registered =
    pthread_atfork([] { lock.lock(), ++forked; }, [] { lock.unlock(); },
                   [] {
                     forks.fetch_add(1, std::memory_order_relaxed);
                     lock.unlock();
                   });

}  // namespace

uint64_t generation() { return forks.load(std::memory_order_relaxed); }

uint64_t children() { return forked; }

std::mutex& fork_lock() { return lock; }

}  // namespace h5feed
