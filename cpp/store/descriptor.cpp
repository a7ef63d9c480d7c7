#include "store/descriptor.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <thread>

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/tasks.h"

namespace h5feed {
namespace {

constexpr int64_t kMaxCall = int64_t{1} << 30;  // one pread moves less than 2 GiB
constexpr int64_t kReadsBeforeMapping = 64;

constexpr int kMostRetries = 8;

std::atomic<bool> mapping_allowed{true};

// The kind of a file system, or zero where that is not known.
template <class File>
uint32_t system_of([[maybe_unused]] File file) {
#ifdef __linux__
  struct statfs system;
  if constexpr (std::is_same_v<File, int>) {
    if (fstatfs(file, &system) == 0) return uint32_t(system.f_type);
  } else {
    if (statfs(file, &system) == 0) return uint32_t(system.f_type);
  }
#endif
  return 0;
}

Identity identify(const struct stat& status) {
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  // Unsigned, so that an absurd date wraps, as it does on the Python side.
  const uint64_t ns = uint64_t(time.tv_sec) * 1000000000u + uint64_t(time.tv_nsec);
  return {uint64_t(status.st_ino), int64_t(status.st_size), int64_t(ns)};
}

void compare(const Identity& now, const Identity& then) {
  if (now.size != then.size) {
    throw ReadError(Fault::changed, "its size went from " + std::to_string(then.size) + " to " +
                                        std::to_string(now.size) + " bytes");
  }
  if (now.mtime_ns != then.mtime_ns) throw ReadError(Fault::changed, "it was modified");
}

int open_for_reading(const char* path) {
  // O_NONBLOCK stops a pipe that was put in the file's place from hanging us. But a file that is
  // leased, as by a file server, must be waited for, and Lustre's reads would fail with that flag.
  int fd, flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
  while ((fd = ::open(path, flags)) < 0) {
    if (errno != EINTR && !(errno == EWOULDBLOCK && flags & O_NONBLOCK)) return -1;
    if (errno == EWOULDBLOCK) flags &= ~O_NONBLOCK;
  }
  fcntl(fd, F_SETFL, 0);
  return fd;
}

// Throws `changed` unless `path` still names the file that was indexed.
int open_indexed(const std::string& path, const Identity& identity) {
  const int fd = open_for_reading(path.c_str());
  if (fd < 0 && (errno == ENOENT || errno == ENOTDIR || errno == ESTALE)) {
    throw ReadError(Fault::changed, "it was deleted or moved");
  }
  if (fd < 0) throw ReadError(Fault::system, "open", errno);
  try {
    struct stat status;
    while (fstat(fd, &status) != 0) {
      if (errno != EINTR) throw ReadError(Fault::system, "fstat", errno);
    }
    if (uint64_t(status.st_ino) != identity.inode && keeps_inodes(path)) {
      throw ReadError(Fault::changed, "it was replaced");
    }
    compare(identify(status), identity);
  } catch (const ReadError&) {
    close(fd);
    throw;
  }
  return fd;
}

}  // namespace

bool keeps_inodes(const std::string& path) {
  switch (system_of(path.c_str())) {
    case 0x65735546:  // FUSE
    case 0xFF534D42:  // CIFS
    case 0xFE534D42:  // SMB2
    case 0x00004D44:  // FAT
    case 0x2011BAB0:  // exFAT
      return false;
  }
  return true;
}

void allow_mapping(bool allow) { mapping_allowed = allow; }

std::shared_ptr<Descriptor> Descriptor::open(const std::string& path, const Identity& identity) {
  return std::make_shared<Descriptor>(open_indexed(path, identity), path, identity);
}

Descriptor::Descriptor(int fd, std::string path, const Identity& identity)
    : fd_(fd), path_(std::move(path)), identity_(identity), born_(generation()) {
  note_file();
}

void Descriptor::note_file() const {
  struct stat status;
  if (fstat(fd_, &status) == 0) device_ = uint64_t(status.st_dev), inode_ = uint64_t(status.st_ino);
}

void Descriptor::recover(const char* call, int code, int attempt) const {
  if (code == EINTR) return;
  if ((code != EAGAIN && code != ESTALE) || attempt > kMostRetries) {
    throw ReadError(Fault::system, call, code);
  }
  if (code == EAGAIN) return std::this_thread::sleep_for(std::chrono::milliseconds(1 << attempt));
  // The server has forgotten the handle. A new one takes its number, which other threads are using.
  const int fresh = open_indexed(path_, identity_);
  dup2(fresh, fd_);
  fcntl(fd_, F_SETFD, FD_CLOEXEC);
  close(fresh);
  note_file();
}

Descriptor::~Descriptor() {
  if (std::byte* base = mapping_.load()) munmap(base, size_t(identity_.size));
  if (owned_ && (!inherited() || holds_same_file())) close(fd_);
}

bool Descriptor::inherited() const { return born_ != generation(); }

// A child may have closed every descriptor, and given the number to another file. Files on two
// devices can have the same inode number.
bool Descriptor::holds_same_file() const {
  struct stat status;
  return fstat(fd_, &status) == 0 && uint64_t(status.st_ino) == inode_ &&
         uint64_t(status.st_dev) == device_;
}

std::shared_ptr<Descriptor> Descriptor::reopen() {
  if (!holds_same_file()) return open(path_, identity_);
#ifdef __linux__
  try {
    const int fd = open_indexed("/proc/self/fd/" + std::to_string(fd_), identity_);
    return std::make_shared<Descriptor>(fd, path_, identity_);
  } catch (const ReadError&) {  // no /proc here
  }
#endif
  try {
    return open(path_, identity_);
  } catch (const ReadError&) {
    if (!owned_.exchange(false)) throw;
  }
  // pread does not use the file position that is shared with the parent.
  return std::make_shared<Descriptor>(fd_, path_, identity_);
}

int Descriptor::duplicate() const {
  const int copy = fcntl(fd_, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw ReadError(Fault::system, "dup", errno);
  return copy;
}

void Descriptor::check() const {
  struct stat status;
  for (int attempt = 0; fstat(fd_, &status) != 0; ++attempt) recover("fstat", errno, attempt);
  compare(identify(status), identity_);
}

void Descriptor::read(int64_t offset, int64_t size, std::byte* out) const {
  for (int attempt = 0; size > 0;) {
    const ssize_t got = pread(fd_, out, size_t(std::min(size, kMaxCall)), off_t(offset));
    if (got > 0) {
      bytes_read += got;
      out += got, offset += got, size -= got, attempt = 0;
    } else if (const int code = errno; got == 0 || code != EINTR) {
      check();
      if (got == 0) throw ReadError(Fault::truncated, "no data at byte " + std::to_string(offset));
      recover("pread", code, attempt++);
    }
  }
}

bool Descriptor::read_timed(int64_t offset, int64_t size, std::byte* out, Warmth& warmth) const {
  return warmth.latency.time(size, [&] { read(offset, size, out); }) > 40000 + 2 * size;
}

int64_t Descriptor::read_cached([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size,
                                [[maybe_unused]] std::byte* out) {
  if (!can_probe_.load(std::memory_order_relaxed)) return -1;
#if defined(__linux__) && defined(RWF_NOWAIT)
  const iovec part{out, size_t(std::min(size, kMaxCall))};
  const ssize_t got = preadv2(fd_, &part, 1, off_t(offset), RWF_NOWAIT);
  if (got >= 0) return bytes_read += got, got;
  if (errno == EAGAIN || errno == EINTR) return 0;
#endif
  // Refused. If the fault is real, the plain read that follows reports it.
  can_probe_.store(false, std::memory_order_relaxed);
  return -1;
}

void Descriptor::read_probing(int64_t offset, int64_t size, std::byte* out, Warmth& warmth) {
  const int64_t cached = read_cached(offset, size, out);
  if (cached == size) return warmth.hit(1);
  const int64_t done = std::max<int64_t>(cached, 0);
  // Where the system cannot say what is cached, the clock has to.
  const bool waited = read_timed(offset + done, size - done, out + done, warmth);
  waited || cached >= 0 ? warmth.miss() : warmth.hit(1);
}

void Descriptor::prefetch([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) const {
#ifdef __linux__
  posix_fadvise(fd_, off_t(offset), off_t(size), POSIX_FADV_WILLNEED);
#endif
}

bool Descriptor::mappable() const {
#ifdef __linux__
  // Under an address-space limit, a mapping would use up what the program needs.
  rlimit limit;
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return false;
  // Local file systems only: over a network, mappings crawl.
  switch (mapping_allowed ? system_of(fd_) : 0) {
    case 0x0000EF53:  // ext2, ext3, ext4
    case 0x58465342:  // xfs
    case 0x9123683E:  // btrfs
    case 0xF2F52010:  // f2fs
    case 0x01021994:  // tmpfs
    case 0x858458F6:  // ramfs
    case 0x794C7630:  // overlayfs
      return true;
  }
#endif
  return false;
}

const std::byte* Descriptor::mapping(int64_t reads) {
  if (std::byte* base = mapping_.load(std::memory_order_acquire)) return base;
  if (small_reads_.fetch_add(reads) + reads < kReadsBeforeMapping) return nullptr;
  if (mapping_tried_.exchange(true) || !mappable()) return nullptr;
  void* base = mmap(nullptr, size_t(identity_.size), PROT_READ, MAP_SHARED, fd_, 0);
  if (base == MAP_FAILED) return nullptr;
  madvise(base, size_t(identity_.size), MADV_RANDOM);
  mapping_.store(static_cast<std::byte*>(base), std::memory_order_release);
  return static_cast<std::byte*>(base);
}

}  // namespace h5feed
