#include "runtime/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace h5feed {
namespace {

std::atomic<uint64_t> forks{0}, forked{0};
std::mutex &lock = *new std::mutex, &of_client = *new std::mutex;
std::vector<int>& private_descriptors = *new std::vector<int>;

void before() { of_client.lock(), lock.lock(), ++forked; }

void after() { lock.unlock(), of_client.unlock(); }

void in_child() {
  forks.fetch_add(1, std::memory_order_relaxed);
  for (const int descriptor : private_descriptors) close(descriptor);
  private_descriptors.clear();
  after();
}

[[maybe_unused]] const int registered = pthread_atfork(before, after, in_child);

}  // namespace

uint64_t generation() { return forks.load(std::memory_order_relaxed); }

uint64_t children() { return forked; }

std::mutex& fork_lock() { return lock; }

std::mutex& client_lock() { return of_client; }

void make_private(int descriptor) {
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  private_descriptors.push_back(descriptor);
}

void close_private(int descriptor) {
  std::vector<int>& all = private_descriptors;
  all.erase(std::remove(all.begin(), all.end(), descriptor), all.end());
  close(descriptor);
}

}  // namespace h5feed
