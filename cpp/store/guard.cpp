#include "store/guard.h"

#ifdef __linux__

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cfenv>

#include "runtime/fork.h"

namespace h5feed {
namespace {

// Holds the running guard's jump buffer. A thread's first use of a `thread_local` may allocate,
// which a handler must not.
pthread_key_t landing;
const bool have_key = pthread_key_create(&landing, nullptr) == 0;

// A forked child may find the handler displaced, as every DataLoader worker does, and installs one
// again. It must be a different function: what displaced the first may pass signals back to it, and
// the two would go round in a circle. So each level of handler has its own predecessor.
constexpr int kLevels = 4;
struct sigaction previous[kLevels];
std::atomic<int> levels_used{0};

template <int Level>
void on_bus_error(int, siginfo_t* info, void*) {
  const bool sent = info->si_code <= 0 || info->si_code == BUS_MCEERR_AO;
  if (void* buffer = sent ? nullptr : pthread_getspecific(landing)) {
    siglongjmp(*static_cast<sigjmp_buf*>(buffer), 1);
  }
  // Not ours, so step aside. A faulting instruction runs again and faults again by itself.
  const int code = errno;
  sigaction(SIGBUS, &previous[Level], nullptr);
  if (sent) raise(SIGBUS);
  errno = code;
}

constexpr std::array<void (*)(int, siginfo_t*, void*), kLevels> kHandlers{
    on_bus_error<0>, on_bus_error<1>, on_bus_error<2>, on_bus_error<3>};

bool is_ours(const struct sigaction& action) {
  // Code that saves and restores a handler with `signal` loses its flags.
  return (action.sa_flags & SA_SIGINFO) && (action.sa_flags & SA_NODEFER) &&
         std::find(kHandlers.begin(), kHandlers.end(), action.sa_sigaction) != kHandlers.end();
}

// Only the first call in each process does anything.
void install() {
  static std::atomic<uint64_t> tried_in{UINT64_MAX};
  const uint64_t process = generation();
  if (tried_in.load() == process || tried_in.exchange(process) == process || !have_key) return;
  struct sigaction found, action = {};
  if (levels_used == kLevels || sigaction(SIGBUS, nullptr, &found) != 0 || is_ours(found)) return;
  const int level = levels_used++;
  previous[level] = found;
  action.sa_sigaction = kHandlers[size_t(level)];
  // With SA_NODEFER, jumping out leaves the signal mask as it was.
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
  sigemptyset(&action.sa_mask);
  sigaction(SIGBUS, &action, nullptr);
}

bool armed() {
  sigset_t blocked;
  struct sigaction now;
  return pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 && !sigismember(&blocked, SIGBUS) &&
         sigaction(SIGBUS, nullptr, &now) == 0 && is_ours(now);
}

}  // namespace

bool guarded(void (*body)(const void*), const void* argument) {
  install();
  sigjmp_buf buffer;
  if (!armed() || pthread_setspecific(landing, &buffer) != 0) return false;
  // A handler starts with the default floating-point modes, and only returning would undo that.
  std::fenv_t modes;
  std::fegetenv(&modes);
  if (sigsetjmp(buffer, 0) != 0) {
    pthread_setspecific(landing, nullptr);
    std::fesetenv(&modes);
    return false;
  }
  body(argument);
  pthread_setspecific(landing, nullptr);
  return true;
}

}  // namespace h5feed

#endif
