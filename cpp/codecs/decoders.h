// A decoder returns its result, which is the start of `out` or a part of `in`. Whatever the input,
// it never writes past `out`.
#pragma once

#include <dlfcn.h>

#include "runtime/bytes.h"
#include "runtime/error.h"

namespace h5feed {

[[noreturn]] inline void damaged(const std::string& why) { throw ReadError(Fault::damaged, why); }

// A shared library from an installed wheel. It stays loaded until the process ends.
class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_LAZY)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  template <class Function>
  void find(const std::string& name, Function*& function) const {
    auto* found = reinterpret_cast<Function*>(dlsym(handle_, name.c_str()));
    if (found == nullptr) throw std::runtime_error("its library does not export " + name);
    if (function == nullptr) function = found;  // if it is set, other threads may be calling it
  }

 private:
  void* handle_;
};

void load_deflate(const Library& library);
Bytes gzip(Bytes in, Bytes out, int64_t);
Bytes zip_deflate(Bytes in, Bytes out, int64_t crc);

Bytes shuffle(Bytes in, Bytes out, int64_t width);
Bytes fletcher32(Bytes in, Bytes out, int64_t);
Bytes lzf(Bytes in, Bytes out, int64_t);

}  // namespace h5feed
