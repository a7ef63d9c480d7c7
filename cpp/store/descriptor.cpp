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
#include <utility>

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/tasks.h"
#include "store/direct.h"

namespace h5feed {
namespace {

constexpr int64_t kMaxCall = int64_t{1} << 30;  // one pread moves less than 2 GiB
constexpr int64_t kReadsBeforeMapping = 64;

constexpr int kMostRetries = 8;

std::atomic<bool> mapping_allowed{true}, cached_pages_used{true}, any_opened_twice{false};

const int64_t kPage = sysconf(_SC_PAGESIZE);
constexpr uint32_t kTmpfs = 0x01021994, kRamfs = 0x858458F6;

bool is_local_disk(uint32_t system) {
  switch (system) {
    case 0x0000EF53:  // ext2, ext3, ext4
    case 0x58465342:  // xfs
    case 0x9123683E:  // btrfs
    case 0xF2F52010:  // f2fs
    case 0x794C7630:  // overlayfs
      return true;
  }
  return false;
}

// Under an address-space limit, a mapping would use up what the program needs.
bool has_address_space() {
  rlimit limit;
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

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

int open_for_reading(const char* path, int more = 0) {
  // O_NONBLOCK stops a pipe that was put in the file's place from hanging us. But a file that is
  // leased, as by a file server, must be waited for, and Lustre's reads would fail with that flag.
  int fd, flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | more;
  while ((fd = ::open(path, flags)) < 0) {
    if (errno != EINTR && !(errno == EWOULDBLOCK && flags & O_NONBLOCK)) return -1;
    if (errno == EWOULDBLOCK) flags &= ~O_NONBLOCK;
  }
  fcntl(fd, F_SETFL, more);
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
void use_cached_pages(bool use) { cached_pages_used = use; }
bool is_on_local_disk(const std::string& path) { return is_local_disk(system_of(path.c_str())); }
bool opens_twice() { return any_opened_twice; }

std::shared_ptr<Descriptor> Descriptor::open(const std::string& path, const Identity& identity,
                                             bool is_copy) {
  return std::make_shared<Descriptor>(open_indexed(path, identity), path, identity, is_copy);
}

Descriptor::Descriptor(int fd, std::string path, const Identity& identity, bool is_copy)
    : fd_(fd), path_(std::move(path)), identity_(identity), is_copy_(is_copy), born_(generation()) {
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
  if (probe_) munmap(probe_, size_t(identity_.size));
  if (direct_fd_ >= 0 && (!inherited() || holds_same_file(direct_fd_))) close(direct_fd_);
  if (owned_ && (!inherited() || holds_same_file(fd_))) close(fd_);
}

bool Descriptor::inherited() const { return born_ != generation(); }

// A child may have closed every descriptor, and given the number to another file. Files on two
// devices can have the same inode number.
bool Descriptor::holds_same_file(int fd) const {
  struct stat status;
  return fstat(fd, &status) == 0 && uint64_t(status.st_ino) == inode_ &&
         uint64_t(status.st_dev) == device_;
}

bool Descriptor::is_stale() const { return inherited() || is_changed_copy_; }

std::shared_ptr<OpenFile> Descriptor::reopen() {
  if (is_changed_copy_ || !holds_same_file(fd_)) return nullptr;
#ifdef __linux__
  try {
    const int fd = open_indexed("/proc/self/fd/" + std::to_string(fd_), identity_);
    return std::make_shared<Descriptor>(fd, path_, identity_, is_copy_);
  } catch (const ReadError&) {  // no /proc here
  }
#endif
  try {
    return open(path_, identity_, is_copy_);
  } catch (const ReadError&) {
    if (!owned_.exchange(false)) throw;
  }
  // pread does not use the file position that is shared with the parent.
  return std::make_shared<Descriptor>(fd_, path_, identity_, is_copy_);
}

void Descriptor::check() const {
  struct stat status;
  for (int attempt = 0; fstat(fd_, &status) != 0; ++attempt) recover("fstat", errno, attempt);
  try {
    compare(identify(status), identity_);
  } catch (const ReadError&) {
    if (!is_copy_) throw;
    is_changed_copy_ = true;
    throw ReadError(Fault::changed_copy, "");
  }
}

void Descriptor::read(int64_t offset, int64_t size, std::byte* out) const {
  for (int attempt = 0; size > 0;) {
    const ssize_t got = pread(fd_, out, size_t(std::min(size, kMaxCall)), off_t(offset));
    if (got > 0) {
      traffic.bytes += got;
      out += got, offset += got, size -= got, attempt = 0;
    } else if (const int code = errno; got == 0 || code != EINTR) {
      check();
      if (got == 0) throw ReadError(Fault::truncated, "no data at byte " + std::to_string(offset));
      recover("pread", code, attempt++);
    }
  }
}

int64_t Descriptor::read_cached([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size,
                                [[maybe_unused]] std::byte* out) {
  if (!can_probe_.load(std::memory_order_relaxed)) return -1;
#if defined(__linux__) && defined(RWF_NOWAIT)
  const iovec part{out, size_t(std::min(size, kMaxCall))};
  const ssize_t got = preadv2(fd_, &part, 1, off_t(offset), RWF_NOWAIT);
  if (got >= 0) return traffic.bytes += got, got;
  if (errno == EAGAIN || errno == EINTR) return 0;
#endif
  // Refused. If the fault is real, the plain read that follows reports it.
  can_probe_.store(false, std::memory_order_relaxed);
  return -1;
}

void Descriptor::open_direct() {
#ifdef __linux__
  if (system_of(fd_) == kTmpfs || system_of(fd_) == kRamfs) return;
  for (const std::string& path : {"/proc/self/fd/" + std::to_string(fd_), path_}) {
    if (direct_fd_ < 0) direct_fd_ = open_for_reading(path.c_str(), O_DIRECT);
    if (direct_fd_ >= 0 && !holds_same_file(direct_fd_)) close(std::exchange(direct_fd_, -1));
  }
  if (direct_fd_ < 0) return;
  any_opened_twice = true;
  int64_t alignment = kPage;
#ifdef STATX_DIOALIGN
  struct statx status;
  if (statx(fd_, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      status.stx_mask & STATX_DIOALIGN) {
    alignment = status.stx_dio_offset_align
                    ? std::max(status.stx_dio_offset_align, status.stx_dio_mem_align)
                    : 0;
  }
#endif
  alignment_ = alignment <= kMostAlignment ? alignment : 0;

  // Linux tells only those who could write a file which of its pages are cached.
  struct stat owner;
  const std::string own = "/proc/self/fd/" + std::to_string(fd_);
  const bool may_ask =
      (fstat(fd_, &owner) == 0 && owner.st_uid == geteuid()) || euidaccess(own.c_str(), W_OK) == 0;
  if (!may_ask || !mapping_allowed || !has_address_space() || size() == 0) return;
  probe_ = mmap(nullptr, size_t(size()), PROT_NONE, MAP_SHARED, fd_, 0);
  if (probe_ == MAP_FAILED) probe_ = nullptr;
#endif
}

OpenFile::MakeQueue Descriptor::queue(bool direct) {
  if (!direct) return nullptr;
  std::call_once(direct_opened_, [this] { open_direct(); });
  return alignment_ ? make_direct_queue : nullptr;
}

bool Descriptor::is_cached([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  if (!probe_ || offset + size > this->size() || !cached_pages_used) return false;
  unsigned char resident[1024];
  // The first pages alone settle it for most ranges that are not cached.
  for (int64_t at = offset / kPage * kPage, most = 4; at < offset + size; most = sizeof resident) {
    const int64_t pages = std::min(most, (offset + size - at + kPage - 1) / kPage);
    if (mincore(static_cast<std::byte*>(probe_) + at, size_t(pages * kPage), resident) != 0)
      return false;
    if (!std::all_of(resident, resident + pages, [](unsigned char page) { return page & 1; }))
      return false;
    at += pages * kPage;
  }
  return true;
#else
  return false;
#endif
}

void Descriptor::prefetch([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) const {
#ifdef __linux__
  posix_fadvise(fd_, off_t(offset), off_t(size), POSIX_FADV_WILLNEED);
#endif
}

bool Descriptor::mappable() const {
  // Over a network, mappings crawl.
  const uint32_t system = mapping_allowed && has_address_space() ? system_of(fd_) : 0;
  return is_local_disk(system) || system == kTmpfs || system == kRamfs;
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
