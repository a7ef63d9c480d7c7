// One HTTP request and its reply.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace h5feed {

using Clock = std::chrono::steady_clock;

// It may hold secrets, so no part of it goes into an error.
struct Address {
  std::string url;
  std::vector<std::string> headers;
  std::string certificates;  // the file with the authorities to trust
};

// What is not known is -1 or empty.
struct Reply {
  int failure = 0;  // libcurl's number for it
  int status = 0;
  int64_t length = -1;
  int64_t first = -1, last = -1, total = -1;  // from Content-Range
  int64_t received = 0;
  int64_t retry_after = 0;  // seconds
  bool is_encoded = false;
  std::string etag, modified, location;

  void add_header(std::string_view line);
};

struct Transfer {
  enum class Kind {
    head,     // a HEAD request
    headers,  // a GET request without a range, whose body is not wanted
    range,    // at most `size` bytes from `offset`, into `out`
    whole,    // all `size` bytes of the object, into `descriptor`
  };

  Kind kind = Kind::range;
  std::shared_ptr<const Address> address;
  // If it is set, the address is taken from here, under `fork_lock`, once the transfer's turn
  // comes.
  std::shared_ptr<const std::shared_ptr<const Address>> latest_address;
  std::string if_match;
  int64_t offset = 0, size = 0;
  std::byte* out = nullptr;
  int descriptor = -1;
  Clock::time_point not_before{};
  Clock::duration longest_stall{};
  Reply reply;
  int write_error = 0;  // an errno

  // Whether the reply's body is what was asked for, as far as its headers say.
  bool wants_body() const;
  // Takes the next bytes of the body. Returns false to end the transfer.
  bool add_body(const char* bytes, int64_t count);
};

}  // namespace h5feed
