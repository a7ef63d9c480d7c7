// Releases the GIL around native work. Only threads that came from Python use this.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace h5feed {

template <class Body>
void without_gil(Body&& body) {
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    body();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
  // stack, which aborts the process at the first C++ destructor. Park the thread, as 3.14 does.
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace h5feed
