/* Preloaded by cluster.py. It makes the files under a folder named "slow" answer as cluster storage
 * does: each request waits, hints do nothing, and no read is ever known to be cached. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#define REAL(name)                                  \
  ({                                                \
    static __typeof__(&name) real;                  \
    real ? real : (real = dlsym(RTLD_NEXT, #name)); \
  })

enum { MICROSECONDS = 2000, BYTES_PER_MICROSECOND = 200, MOST = 1 << 16, LUSTRE = 0x0BD00BD0 };

static _Atomic char slow[MOST];

static int is_slow(int fd) { return fd >= 0 && fd < MOST && slow[fd]; }

static ssize_t after_waiting(int fd, ssize_t got) {
  if (is_slow(fd) && got >= 0) usleep(MICROSECONDS + got / BYTES_PER_MICROSECOND);
  return got;
}

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int fd = REAL(open64)(path, flags, flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, int) : 0);
  va_end(rest);
  int inherited = -1;
  sscanf(path, "/proc/self/fd/%d", &inherited);
  if (fd >= 0 && fd < MOST) slow[fd] = strstr(path, "/slow/") || is_slow(inherited);
  after_waiting(fd, 0);
  return fd;
}

int close(int fd) {
  if (is_slow(fd)) slow[fd] = 0;
  return REAL(close)(fd);
}

ssize_t read(int fd, void* out, size_t size) {
  return after_waiting(fd, REAL(read)(fd, out, size));
}

ssize_t pread64(int fd, void* out, size_t size, off64_t offset) {
  return after_waiting(fd, REAL(pread64)(fd, out, size, offset));
}

ssize_t preadv64v2(int fd, const struct iovec* parts, int count, off64_t offset, int flags) {
  if (is_slow(fd)) return errno = EOPNOTSUPP, -1;
  return REAL(preadv64v2)(fd, parts, count, offset, flags);
}

int fstatfs64(int fd, struct statfs64* system) {
  const int result = REAL(fstatfs64)(fd, system);
  if (is_slow(fd)) system->f_type = LUSTRE;
  return result;
}

int open(const char*, int, ...) __attribute__((alias("open64")));
ssize_t pread(int, void*, size_t, off_t) __attribute__((alias("pread64")));
