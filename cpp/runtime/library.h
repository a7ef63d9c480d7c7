// A shared library from an installed wheel. It stays loaded until the process ends.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace h5feed {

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

}  // namespace h5feed
