#include "runtime/interpreter.h"

#include <unistd.h>

#include <cstring>

#include "codecs/filters.h"
#include "runtime/error.h"
#include "runtime/fork.h"

namespace h5feed {
namespace {

PyInterpreterState* interpreter = nullptr;
PyObject *inflate_zlib = nullptr, *inflate_raw = nullptr, *checksum = nullptr;

// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
// stack, and that aborts the process at the first C++ destructor. Park the thread, as 3.14 does.
template <class Body>
void park_if_ended(Body&& body) {
  try {
    body();
  } catch (...) {
    for (;;) pause();
  }
}

enum class Outcome { done, invalid, wrong_crc, no_memory };

Outcome call_inflate(Bytes in, Bytes out, std::optional<uint32_t> crc, int64_t& size) {
  PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(in.data), in.size, PyBUF_READ);
  PyObject* result = view ? PyObject_CallFunction(crc ? inflate_raw : inflate_zlib, "On", view,
                                                  Py_ssize_t(out.size))
                          : nullptr;
  PyObject* sum = result && crc ? PyObject_CallOneArg(checksum, result) : nullptr;
  Outcome outcome = Outcome::invalid;
  Py_buffer buffer;
  if (result && (sum || !crc) && PyObject_GetBuffer(result, &buffer, PyBUF_SIMPLE) == 0) {
    if (buffer.len <= out.size) {
      size = buffer.len;
      std::memcpy(out.data, buffer.buf, size_t(size));
      outcome = !crc || PyLong_AsUnsignedLong(sum) == *crc ? Outcome::done : Outcome::wrong_crc;
    }
    PyBuffer_Release(&buffer);
  } else if (PyErr_ExceptionMatches(PyExc_MemoryError)) {
    outcome = Outcome::no_memory;
  }
  PyErr_Clear();
  Py_XDECREF(sum);
  Py_XDECREF(result);
  Py_XDECREF(view);
  return outcome;
}

// Making and deleting a thread state take locks of the interpreter's, without the GIL, and a child
// forked meanwhile would wait for them. From 3.13 on, Python holds the main one across a fork
// itself, and so takes it before ours.
std::unique_lock<std::mutex> hold_off_forks() {
  if (PY_VERSION_HEX >= 0x030D0000) return {};
  return std::unique_lock<std::mutex>(fork_lock(ForkLock::interpreter));
}

int64_t inflate(Bytes in, Bytes out, std::optional<uint32_t> crc) {
  PyThreadState* state = PyGILState_GetThisThreadState();
  const bool foreign = state == nullptr;
  if (foreign) {
    const auto lock = hold_off_forks();
    state = PyThreadState_New(interpreter);
    if (state == nullptr) throw std::bad_alloc();
  }
  restore_gil(state);
  int64_t size = 0;
  Outcome outcome = Outcome::invalid;
  park_if_ended([&] { outcome = call_inflate(in, out, crc, size); });
  if (foreign) PyThreadState_Clear(state);
  PyEval_SaveThread();
  if (foreign) {
    const auto lock = hold_off_forks();
    PyThreadState_Delete(state);
  }
  if (outcome == Outcome::done) return size;
  if (outcome == Outcome::no_memory) throw std::bad_alloc();
  throw ReadError(Fault::damaged,
                  outcome == Outcome::wrong_crc
                      ? "its CRC-32 does not match"
                      : "it is not valid deflate data, or decodes to more than its declared size");
}

}  // namespace

void restore_gil(PyThreadState* state) {
  park_if_ended([&] { PyEval_RestoreThread(state); });
}

void borrow_inflate(PyObject* zlib_decompress, PyObject* deflate_decompress, PyObject* crc32) {
  interpreter = PyInterpreterState_Get();
  inflate_zlib = Py_NewRef(zlib_decompress);
  inflate_raw = Py_NewRef(deflate_decompress);
  checksum = Py_NewRef(crc32);
  set_inflate(inflate);
}

}  // namespace h5feed
