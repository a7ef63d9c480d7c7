/* Preloaded by the tests, to make system calls misbehave as the variable FAULT says. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FAIL(code) (errno = (code), -1)

_Atomic long injected;
/* With "slow": the requests so far, and the most that were in flight together. */
_Atomic long requests, most_in_flight;
static _Atomic long in_flight;
/* The most ranges that were prefetched in a row, with no read that waits between them. */
_Atomic long longest_prefetch;
static _Thread_local long prefetched;
static _Thread_local unsigned calls;

static int fault(const char* name) {
  const char* wanted = getenv("FAULT");
  const int active = wanted != NULL && strstr(wanted, name) != NULL;
  injected += active;
  return active;
}

static void request(const char* kind) {
  if (!fault(kind)) return;
  const long now = ++in_flight;
  if (now > most_in_flight) most_in_flight = now;
  ++requests;
  usleep(5000);
  --in_flight;
}

/* With "stale", a descriptor stays stale until a new one takes its number. */
static _Atomic char renewed[4096];

int dup2(int from, int to) {
  renewed[to % 4096] = !fault("for-good");
  return REAL(dup2)(from, to);
}

ssize_t pread64(int fd, void* out, size_t size, off64_t offset) {
  prefetched = 0;
  request("slow-reads");
  if (!renewed[fd % 4096] && fault("stale")) return FAIL(ESTALE);
  if (fault("EAGAIN") && (++calls % 50 == 1 || fcntl(fd, F_GETFL) & O_NONBLOCK))
    return FAIL(EAGAIN);
  if (fault("EIO")) return FAIL(EIO);
  if (fault("EINTR") && ++calls % 3 != 0) return FAIL(EINTR);
  return REAL(pread64)(fd, out, fault("short") ? (size + 2) / 3 : size, offset);
}

ssize_t pread(int fd, void* out, size_t size, off_t offset) {
  return pread64(fd, out, size, offset);
}

ssize_t preadv64v2(int fd, const struct iovec* parts, int count, off64_t offset, int flags) {
  if (fault("EIO")) return FAIL(EIO);
  if (fault("EINTR")) return FAIL(EINTR);
  if (fault("no-nowait")) return FAIL(EOPNOTSUPP);
  if (fault("uncached")) return ++calls % 2 ? FAIL(EAGAIN) : 0;
  const struct iovec half = {parts->iov_base, parts->iov_len / 2};
  return REAL(preadv64v2)(fd, fault("short") ? &half : parts, count, offset, flags);
}

int posix_fadvise64(int fd, off64_t offset, off64_t size, int advice) {
  if (advice == POSIX_FADV_WILLNEED && ++prefetched > longest_prefetch) {
    longest_prefetch = prefetched;
  }
  return fault("no-fadvise") ? ENOSYS : REAL(posix_fadvise64)(fd, offset, size, advice);
}

void* mmap64(void* address, size_t size, int protection, int flags, int fd, off64_t offset) {
  if (fd >= 0 && protection == PROT_READ && fault("no-mmap")) return errno = ENODEV, MAP_FAILED;
  return REAL(mmap64)(address, size, protection, flags, fd, offset);
}

int memfd_create(const char* name, unsigned flags) {
  return fault("no-memfd") ? FAIL(ENOSYS) : REAL(memfd_create)(name, flags);
}

int flock(int fd, int operation) {
  return fault("no-locks") ? FAIL(ENOLCK) : REAL(flock)(fd, operation);
}

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, int) : 0;
  va_end(rest);
  request("slow-opens");
  if (flags & O_DIRECT && fault("no-direct")) return FAIL(EINVAL);
  if (strncmp(path, "/proc/", 6) == 0 && fault("no-proc")) return FAIL(ENOENT);
  return REAL(open64)(path, flags, mode);
}

/* Every file gets the same inode number, as files on different devices can. */
int fstat(int fd, struct stat* status) {
  const int result = fstatat(fd, "", status, AT_EMPTY_PATH);
  if (fault("inode=")) status->st_ino = strtoul(strchr(getenv("FAULT"), '=') + 1, NULL, 10);
  return result;
}

int fstat64(int fd, struct stat64* status) { return fstat(fd, (struct stat*)status); }

/* Containers may block the asynchronous calls, and a signal may interrupt a wait for them. */
long syscall(long number, ...) {
  long a[6];
  va_list rest;
  va_start(rest, number);
  for (int i = 0; i < 6; ++i) a[i] = va_arg(rest, long);
  va_end(rest);
  if (number == SYS_io_setup && fault("no-aio")) return FAIL(ENOSYS);
  if (number == SYS_io_submit && fault("aio-full")) return FAIL(EAGAIN);
  if (number == SYS_io_getevents && fault("EINTR") && ++calls % 2) return FAIL(EINTR);
  return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
