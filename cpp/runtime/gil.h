// Releases the GIL around native work. Only threads that came from Python use this.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

#include "runtime/checkpoint.h"

namespace h5feed {

// What a thread that waits for long does now and then, with the GIL held. It may throw.
inline void (*attend_to_python)() = nullptr;

inline void take_gil(PyThreadState* state) {
  // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
  // stack, which aborts the process at the first C++ destructor. Park the thread, as 3.14 does.
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
}

template <class Body>
void without_gil(Body&& body) {
  PyThreadState* const state = PyEval_SaveThread();
  const std::function<void()> visit = [state] {
    struct Release {
      ~Release() { PyEval_SaveThread(); }
    };
    take_gil(state);
    const Release release;
    attend_to_python();
  };
  std::exception_ptr error;
  try {
    const Setting visiting(visit_python, &visit);
    body();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  take_gil(state);
  if (error) std::rethrow_exception(error);
}

}  // namespace h5feed
