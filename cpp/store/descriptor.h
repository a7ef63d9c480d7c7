// The back end for local and mounted files: a descriptor, and the system calls that read it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "store/backend.h"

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
// For tests: without them, a direct read goes to the disk whatever the page cache holds.
void use_cached_pages(bool use);
// Whether direct reads are a gain on a file's kind of file system, which they are on a local disk.
bool is_on_local_disk(const std::string& path);
// Whether any file has had a second descriptor, for direct reads.
bool opens_twice();

class Descriptor final : public OpenFile {
 public:
  // Throws `changed` unless `path` still names the file that was indexed, or its staged copy.
  static std::shared_ptr<Descriptor> open(const std::string& path, const Identity& identity,
                                          bool is_copy);

  Descriptor(int fd, std::string path, const Identity& identity, bool is_copy);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() override;

  int64_t size() const override { return identity_.size; }
  // It goes by the size and the modification time.
  void check() const override;
  void read(int64_t offset, int64_t size, std::byte* out) const override;

  bool is_stale() const override;
  // In a forked child: a descriptor of the child's own for the same file, even if its path names
  // another by now. Takes over the inherited one where nothing else reaches that file.
  std::shared_ptr<OpenFile> reopen() override;

  MakeQueue queue(bool direct) override;
  int64_t read_cached(int64_t offset, int64_t size, std::byte* out) override;
  bool is_cached(int64_t offset, int64_t size) override;
  void prefetch(int64_t offset, int64_t size) const override;
  const std::byte* mapping(int64_t reads) override;
  bool mappable() const override;

  // These are for direct.cpp, once `queue` has found that direct reads work.
  int direct_fd() const { return direct_fd_; }
  int64_t alignment() const { return alignment_; }
  void refuse_direct() { alignment_ = 0; }

 private:
  bool inherited() const;
  bool holds_same_file(int fd) const;
  void open_direct();
  void note_file() const;
  // Throws, unless a call that failed with this error is worth making again.
  void recover(const char* call, int code, int attempt) const;

  const int fd_;
  const std::string path_;
  const Identity identity_;
  const bool is_copy_;
  const uint64_t born_;
  mutable std::atomic<bool> is_changed_copy_{false};
  mutable std::atomic<uint64_t> device_{0}, inode_{0};
  std::atomic<bool> owned_{true};
  std::atomic<bool> can_probe_{true};
  std::atomic<int64_t> small_reads_{0};
  std::atomic<bool> mapping_tried_{false};
  std::atomic<std::byte*> mapping_{nullptr};
  std::once_flag direct_opened_;
  int direct_fd_ = -1;
  std::atomic<int64_t> alignment_{0};  // 0 where there are no direct reads
  void* probe_ = nullptr;              // a mapping that is never touched, for asking what is cached
};

}  // namespace h5feed
