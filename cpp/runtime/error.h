// The one exception that reads throw. Python turns it into a message that names the file.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace h5feed {

enum class Fault {
  system,     // a system call failed; see `code`
  changed,    // the file is no longer the one that was indexed
  truncated,  // the file ends before a range does
  damaged,    // a chunk does not decode
  invalid,    // an array's values are not those of offsets or columns; `what` has the whole remedy
  changed_copy,  // the file's staged copy changed, and is not used again
  remote,        // a server did not give the bytes; see `RemoteFailure`
};

// Where a read failed, for the message. `table` is a `Table::id`. What is not known is -1.
struct Site {
  int64_t file = -1, array = -1, table = -1, chunk = -1;
};

struct ReadError : std::runtime_error {
  ReadError(Fault kind, const std::string& detail, int errno_value = 0)
      : std::runtime_error(detail), fault(kind), code(errno_value) {}

  Fault fault;
  int code;
  Site site;  // filled in on the way up
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Sizes stay below 2^62, so the sum of two of them cannot overflow either.
constexpr int64_t kMaxSize = int64_t{1} << 62;

inline int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  require(a >= 0 && b >= 0 && !__builtin_mul_overflow(a, b, &product) && product < kMaxSize,
          "a size is negative or does not fit in 62 bits");
  return product;
}

}  // namespace h5feed
