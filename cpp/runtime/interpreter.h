// The core's dealings with the Python interpreter: the GIL, and the inflate that it borrows.
#pragma once

#include <Python.h>

#include <exception>

namespace h5feed {

// Takes the GIL back. During shutdown, never returns in a daemon thread.
void restore_gil(PyThreadState* state);

template <class Body>
void without_gil(Body&& body) {
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    body();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  restore_gil(state);
  if (error) std::rethrow_exception(error);
}

// Makes the core inflate with these functions of the `deflate` package, which it keeps for good.
// They are called with the GIL, and release it while they work.
void borrow_inflate(PyObject* zlib_decompress, PyObject* deflate_decompress, PyObject* crc32);

}  // namespace h5feed
