#include "io/descriptor.h"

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

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/tasks.h"

namespace h5feed {
namespace {

constexpr int64_t kMaxCall = int64_t{1} << 30;  // one pread moves less than 2 GiB
constexpr int64_t kReadsBeforeMapping = 64;

Identity identify(int fd) {
  struct stat status;
  while (fstat(fd, &status) != 0) {
    if (errno == ESTALE) throw ReadError(Fault::changed, "it was deleted or replaced");
    if (errno != EINTR) throw ReadError(Fault::system, "fstat", errno);
  }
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

}  // namespace

std::shared_ptr<Descriptor> Descriptor::open(const std::string& path, const Identity& identity) {
  int fd;
  // O_NONBLOCK means nothing to a regular file, and stops a pipe put in its place from hanging us.
  while ((fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ESTALE) {
      throw ReadError(Fault::changed, "it was deleted or moved");
    }
    if (errno != EINTR) throw ReadError(Fault::system, "open", errno);
  }
  auto descriptor = std::make_shared<Descriptor>(fd, identity);
  const Identity now = identify(fd);
  if (now.inode != identity.inode) throw ReadError(Fault::changed, "it was replaced");
  compare(now, identity);
  return descriptor;
}

Descriptor::Descriptor(int fd, const Identity& identity)
    : fd_(fd), identity_(identity), born_(generation()) {
  struct stat status;
  if (fstat(fd, &status) == 0) device_ = uint64_t(status.st_dev);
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
  return fstat(fd_, &status) == 0 && uint64_t(status.st_ino) == identity_.inode &&
         uint64_t(status.st_dev) == device_;
}

std::shared_ptr<Descriptor> Descriptor::reopen(const std::string& path) {
  if (!holds_same_file()) return open(path, identity_);
#ifdef __linux__
  try {
    return open("/proc/self/fd/" + std::to_string(fd_), identity_);
  } catch (const ReadError&) {  // no /proc here
  }
#endif
  try {
    return open(path, identity_);
  } catch (const ReadError&) {
    if (!owned_.exchange(false)) throw;
  }
  // pread does not use the file position that is shared with the parent.
  return std::make_shared<Descriptor>(fd_, identity_);
}

int Descriptor::duplicate() const {
  const int copy = fcntl(fd_, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw ReadError(Fault::system, "dup", errno);
  return copy;
}

void Descriptor::check() const { compare(identify(fd_), identity_); }

void Descriptor::read(int64_t offset, int64_t size, std::byte* out) const {
  while (size > 0) {
    const ssize_t got = pread(fd_, out, size_t(std::min(size, kMaxCall)), off_t(offset));
    if (got > 0) {
      bytes_read += got;
      out += got;
      offset += got;
      size -= got;
    } else if (got == 0 || errno != EINTR) {
      const int code = errno;
      check();
      if (got < 0) throw ReadError(Fault::system, "pread", code);
      throw ReadError(Fault::truncated, "no data at byte " + std::to_string(offset));
    }
  }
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
  cached >= 0 && cached < size ? warmth.miss() : warmth.hit(1);
  const int64_t done = std::max<int64_t>(cached, 0);
  read(offset + done, size - done, out + done);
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
  struct statfs system;
  if (fstatfs(fd_, &system) != 0) return false;
  // Local file systems only: over a network, mappings crawl.
  switch (uint32_t(system.f_type)) {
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
