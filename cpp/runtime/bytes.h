// Plain memory, borrowed or owned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace h5feed {

struct Bytes {
  std::byte* data = nullptr;
  int64_t size = 0;
};

template <class T>
struct View {
  const T* data = nullptr;
  int64_t size = 0;

  const T& operator[](int64_t i) const { return data[i]; }
};

// Uninitialised memory that only grows.
class Scratch {
 public:
  // The old contents are lost if it has to grow.
  std::byte* reserve(int64_t size) {
    if (size > capacity_) {
      bytes_.reset(new std::byte[size_t(size)]);
      capacity_ = size;
    }
    return bytes_.get();
  }

  std::byte* data() const { return bytes_.get(); }
  int64_t capacity() const { return capacity_; }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  int64_t capacity_ = -1;
};

}  // namespace h5feed
