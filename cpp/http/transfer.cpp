#include "http/transfer.h"

#include <strings.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstring>

namespace h5feed {
namespace {

// An unwanted body up to this size is read all the same, which keeps its connection usable.
constexpr int64_t kMostDiscarded = 64 << 10;

bool is(std::string_view text, std::string_view word) {
  return text.size() == word.size() && strncasecmp(text.data(), word.data(), word.size()) == 0;
}

// The number that follows the first of some characters, or -1.
int64_t number_after(std::string_view text, const char* marks) {
  const size_t mark = text.find_first_of(marks), start = *marks ? mark + 1 : 0;
  int64_t number = -1;
  if (!*marks || mark != text.npos)
    std::from_chars(text.data() + start, text.data() + text.size(), number);
  return number;
}

}  // namespace

void Reply::add_header(std::string_view line) {
  if (line.substr(0, 5) == "HTTP/") {  // which may follow an interim reply
    *this = {};
    status = int(number_after(line, " "));
    return;
  }
  const size_t colon = line.find(':'), start = line.find_first_not_of(" \t\r\n", colon + 1);
  if (colon == line.npos || start == line.npos) return;
  const std::string_view name = line.substr(0, colon),
                         value = line.substr(start, line.find_last_not_of(" \t\r\n") + 1 - start);
  if (is(name, "content-length")) length = number_after(value, "");
  if (is(name, "content-encoding")) is_encoded = !is(value, "identity");
  if (is(name, "etag")) etag = value;
  if (is(name, "last-modified")) modified = value;
  if (is(name, "content-range")) {
    first = number_after(value, " ="), last = number_after(value, "-");
    total = number_after(value, "/");
  }
}

bool Transfer::wants_body() const {
  if (kind == Kind::head || kind == Kind::headers || reply.is_encoded) return false;
  if (reply.status == 200) return offset == 0 && reply.length == size;
  return reply.status == 206 && reply.first == offset && reply.last >= offset &&
         reply.last - offset < size;
}

bool Transfer::add_body(const char* bytes, int64_t count) {
  const int64_t at = reply.received;
  reply.received += count;
  if (!wants_body()) return reply.received <= kMostDiscarded;
  if (reply.received > size) return false;
  if (kind == Kind::range) return std::memcpy(out + at, bytes, size_t(count)), true;
  for (int64_t done = 0; done < count;) {
    const ssize_t written = pwrite(descriptor, bytes + done, size_t(count - done), at + done);
    if (written < 0) return write_error = errno, false;
    done += written;
  }
  return true;
}

}  // namespace h5feed
