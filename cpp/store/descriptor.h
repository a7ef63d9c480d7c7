// One open file, and the system calls that read it. Every method may be called from any thread.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "store/warmth.h"

namespace h5feed {

// What a file was when it was indexed. The device number is left out: it can differ between the
// nodes of a cluster.
struct Identity {
  uint64_t inode;
  int64_t size;
  int64_t mtime_ns;
};

// False on file systems that may give an untouched file another inode number at any time.
bool keeps_inodes(const std::string& path);

void allow_mapping(bool allow);

class Descriptor {
 public:
  // Throws `changed` unless `path` still names the file that was indexed.
  static std::shared_ptr<Descriptor> open(const std::string& path, const Identity& identity);

  Descriptor(int fd, std::string path, const Identity& identity);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  // In a forked child: a descriptor of the child's own for the same file, even if its path names
  // another by now. Takes over the inherited one where nothing else reaches that file.
  std::shared_ptr<Descriptor> reopen();

  bool inherited() const;
  int64_t size() const { return identity_.size; }

  // A second descriptor for the same file, which the caller must close.
  int duplicate() const;

  // Throws `changed` if the size or the modification time has moved.
  void check() const;

  // Reads all of the range or throws.
  void read(int64_t offset, int64_t size, std::byte* out) const;

  // Like `read`, and notes its latency. Returns whether it took longer than a cached read would.
  bool read_timed(int64_t offset, int64_t size, std::byte* out, Warmth& warmth) const;

  // Reads as much as the page cache holds, without waiting for the disk. Returns the byte count,
  // or -1 where the system cannot do that.
  int64_t read_cached(int64_t offset, int64_t size, std::byte* out);

  // Like `read`, and tells `warmth` whether it had to wait for the disk.
  void read_probing(int64_t offset, int64_t size, std::byte* out, Warmth& warmth);

  // Starts the disk on a range that will be read soon.
  void prefetch(int64_t offset, int64_t size) const;

  // The whole file, mapped, once `reads` small reads have added up to enough to repay a mapping.
  // Null before that, and wherever mapping is unwise. These addresses can raise SIGBUS: see
  // gather.h.
  const std::byte* mapping(int64_t reads);

  // Whether `mapping` can ever succeed here.
  bool mappable() const;

 private:
  bool holds_same_file() const;
  void note_file() const;
  // Throws, unless a call that failed with this error is worth making again.
  void recover(const char* call, int code, int attempt) const;

  const int fd_;
  const std::string path_;
  const Identity identity_;
  const uint64_t born_;
  mutable std::atomic<uint64_t> device_{0}, inode_{0};
  std::atomic<bool> owned_{true};
  std::atomic<bool> can_probe_{true};
  std::atomic<int64_t> small_reads_{0};
  std::atomic<bool> mapping_tried_{false};
  std::atomic<std::byte*> mapping_{nullptr};
};

}  // namespace h5feed
