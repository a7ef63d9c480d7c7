// A request to a server can wait for long. Such a wait stops at a checkpoint now and then, where it
// may be ended by an exception.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <stdexcept>
#include <utility>

namespace h5feed {

constexpr std::chrono::milliseconds kCheckpointInterval{20};

// Sets a variable for as long as it lives.
template <class T>
class Setting {
 public:
  Setting(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { variable_ = before_; }

 private:
  T& variable_;
  const T before_;
};

// Whether the task that this thread runs has been cancelled.
inline thread_local const std::atomic<bool>* cancelled = nullptr;
// On a thread that came from Python: it runs signal handlers, and signs addresses.
inline thread_local const std::function<void()>* visit_python = nullptr;

struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the reads were cancelled") {}
};

inline void throw_if_cancelled() {
  if (cancelled && *cancelled) throw Cancelled();
}

inline void checkpoint() {
  throw_if_cancelled();
  if (visit_python) (*visit_python)();
}

}  // namespace h5feed
