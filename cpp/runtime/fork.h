// The only part of the core that hears of fork. Everything else compares generations.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace h5feed {

// Advances in the child of every fork.
uint64_t generation();
// Advances in the parent, just before every fork.
uint64_t children();

// This lock is taken around every fork, so that a child finds what it guards in one piece. Hold it
// only briefly, and never while waiting for the GIL.
std::mutex& fork_lock();

// The HTTP client holds this while it is in libcurl, and a fork waits for it. Otherwise a child
// could find a lock of the TLS library taken for good.
std::mutex& client_lock();
// No child gets a private descriptor, since it would hold the parent's connection open. Call these
// with `client_lock` held.
void make_private(int descriptor);
void close_private(int descriptor);

// One T for each process. A child abandons its parent's: another thread may have been halfway
// through it, and even destroying its locks could hang. None is ever destroyed, so threads that
// outlive `main` stay safe too.
template <class T>
T& process_local() {
  struct Held {
    uint64_t born = generation();
    Held* abandoned = nullptr;
    T value;
  };
  static std::atomic<Held*> current{nullptr};
  Held* held = current.load(std::memory_order_acquire);
  while (held == nullptr || held->born != generation()) {
    auto* fresh = new Held;
    fresh->abandoned = held;
    if (current.compare_exchange_strong(held, fresh, std::memory_order_acq_rel)) {
      return fresh->value;
    }
    delete fresh;
  }
  return held->value;
}

}  // namespace h5feed
