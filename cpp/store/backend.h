// What a kind of storage has to offer: ranged reads of one open file. Merging them, keeping many in
// flight and checking for changes are written once above it, in reader.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "store/warmth.h"

namespace h5feed {

class Queue;

// Fetching so many unwanted bytes from a server costs less than one more request.
constexpr int64_t kRemoteGap = 32 << 10;

// Every method may be called from any thread.
class OpenFile {
 public:
  virtual ~OpenFile() = default;

  virtual int64_t size() const = 0;
  // Throws `changed` if the file is no longer the one that was indexed.
  virtual void check() const = 0;
  // Reads all of the range or throws.
  virtual void read(int64_t offset, int64_t size, std::byte* out) const = 0;

  // Whether it has to be opened anew, as in a forked child. `reopen` may then do better than the
  // name.
  virtual bool is_stale() const = 0;
  virtual std::shared_ptr<OpenFile> reopen() { return nullptr; }

  // Whether each read is a request to a server. Such a file holds no descriptor.
  virtual bool is_remote() const { return false; }

  // Makes a queue for many reads in flight. Null if it has none for such reads, and hints or
  // threads have to do. `direct` reads go past the page cache.
  using MakeQueue = std::unique_ptr<Queue> (*)();
  virtual MakeQueue queue(bool direct) = 0;

  // The rest is for storage with a page cache.

  // Reads as much as the cache holds, without waiting, and starts on the rest. Returns the byte
  // count, or -1 where the system cannot do that.
  virtual int64_t read_cached(int64_t, int64_t, std::byte*) { return -1; }
  // Whether the cache is known to hold all of a range. Asking starts no read.
  virtual bool is_cached(int64_t, int64_t) { return false; }
  // Starts the disk on a range that will be read soon.
  virtual void prefetch(int64_t, int64_t) const {}
  // The whole file, mapped, once so many small reads have added up to enough to repay a mapping.
  // Null before that, and wherever mapping is unwise. These addresses can raise SIGBUS: see
  // gather.h.
  virtual const std::byte* mapping(int64_t) { return nullptr; }
  virtual bool mappable() const { return false; }

  // Like `read`, and notes its latency. Returns whether it took longer than a cached read would.
  bool read_timed(int64_t offset, int64_t size, std::byte* out, Warmth& warmth) const {
    return warmth.latency.time(size, [&] { read(offset, size, out); }) > 40000 + 2 * size;
  }
};

// Reads that one thread has in flight. Destroying it ends those that are left.
class Queue {
 public:
  static constexpr int64_t kLongestRead = 2 << 20;

  struct Arrival {
    size_t tag;
    // They last until the next call. Null means that `OpenFile::read` has to try, and say why not.
    const std::byte* bytes;
    std::exception_ptr error = nullptr;
  };

  virtual ~Queue() = default;
  // Returns false if it is full, which it never is with nothing in flight. If there is a `target`,
  // it may put the bytes there.
  virtual bool start(OpenFile& file, int64_t offset, int64_t size, std::byte* target,
                     size_t tag) = 0;
  // Waits for any one of the reads.
  virtual Arrival next() = 0;
};

}  // namespace h5feed
