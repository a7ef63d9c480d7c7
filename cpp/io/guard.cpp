#include "io/guard.h"

#ifdef __linux__

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <atomic>
#include <cerrno>
#include <cfenv>

namespace h5feed {
namespace {

// Holds the running guard's jump buffer. A thread's first use of a `thread_local` may allocate,
// which a handler must not.
pthread_key_t landing;
const bool have_key = pthread_key_create(&landing, nullptr) == 0;

struct sigaction previous;
std::atomic<bool> tried{false};

void on_bus_error(int, siginfo_t* info, void*) {
  const bool sent = info->si_code <= 0 || info->si_code == BUS_MCEERR_AO;
  if (void* buffer = sent ? nullptr : pthread_getspecific(landing)) {
    siglongjmp(*static_cast<sigjmp_buf*>(buffer), 1);
  }
  // Not ours, so step aside. A faulting instruction runs again and faults again by itself.
  const int code = errno;
  sigaction(SIGBUS, &previous, nullptr);
  if (sent) raise(SIGBUS);
  errno = code;
}

// Never a second time, even in a forked child: the handler that displaced this one may pass signals
// back to it, and the two would go round in a circle.
void install() {
  if (tried.load() || tried.exchange(true) || !have_key) return;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  // With SA_NODEFER, jumping out leaves the signal mask as it was.
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
  sigemptyset(&action.sa_mask);
  if (sigaction(SIGBUS, nullptr, &previous) == 0) sigaction(SIGBUS, &action, nullptr);
}

bool armed() {
  sigset_t blocked;
  struct sigaction now;
  return pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 && !sigismember(&blocked, SIGBUS) &&
         sigaction(SIGBUS, nullptr, &now) == 0 && now.sa_sigaction == on_bus_error &&
         // Code that saves and restores a handler with `signal` loses its flags.
         (now.sa_flags & SA_SIGINFO) && (now.sa_flags & SA_NODEFER);
}

}  // namespace

Guarded guarded(void (*body)(const void*), const void* argument) {
  install();
  sigjmp_buf buffer;
  if (!armed() || pthread_setspecific(landing, &buffer) != 0) return Guarded::unavailable;
  // A handler starts with the default floating-point modes, and only returning would undo that.
  std::fenv_t modes;
  std::fegetenv(&modes);
  if (sigsetjmp(buffer, 0) != 0) {
    pthread_setspecific(landing, nullptr);
    std::fesetenv(&modes);
    return Guarded::faulted;
  }
  body(argument);
  pthread_setspecific(landing, nullptr);
  return Guarded::done;
}

}  // namespace h5feed

#endif
