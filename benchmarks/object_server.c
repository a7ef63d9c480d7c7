/* Started by urls.py. It serves the working directory on 127.0.0.1 as slowly as an object store:
 * each reply is late, and each connection has a limited rate. It prints its port. Linux only. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MICROSECONDS = 30000, BYTES_PER_MICROSECOND = 80, SLICE = 1 << 20 };

static void answer(int client, const char* request) {
  char method[8] = "", name[1024] = "";
  sscanf(request, "%7s /%1023[^ ?]", method, name);
  usleep(MICROSECONDS);
  const int file = name[0] == '/' || strstr(name, "..") ? -1 : open(name, O_RDONLY);
  struct stat status;
  if (fstat(file, &status) != 0) {
    dprintf(client, "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n");
    return;
  }
  off_t at = 0, last = status.st_size;
  const char* range = strcasestr(request, "\nrange: bytes=");
  if (range) sscanf(strchr(range, '=') + 1, "%ld-%ld", &at, &last);
  if (last >= status.st_size) last = status.st_size - 1;
  char part[96] = "";
  if (range) sprintf(part, "Content-Range: bytes %ld-%ld/%ld\r\n", at, last, status.st_size);
  dprintf(client, "HTTP/1.1 %s\r\nETag: \"%ld\"\r\nContent-Length: %ld\r\n%s\r\n",
          range ? "206 Partial Content" : "200 OK", status.st_mtime, last + 1 - at, part);
  while (strcmp(method, "HEAD") != 0 && at <= last) {
    const off_t size = last + 1 - at < SLICE ? last + 1 - at : SLICE;
    usleep(size / BYTES_PER_MICROSECOND);
    if (sendfile(client, file, &at, size) <= 0) break;
  }
  close(file);
}

static void* serve(void* argument) {
  const int client = (int)(long)argument, on = 1;
  setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  char request[8192];
  ssize_t size = 0, more;
  while ((more = read(client, request + size, sizeof request - 1 - size)) > 0) {
    request[size += more] = 0;
    if (strstr(request, "\r\n\r\n")) answer(client, request), size = 0;
  }
  close(client);
  return NULL;
}

int main(void) {
  signal(SIGPIPE, SIG_IGN);
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void*)&address, size) || listen(listener, 4096)) return 1;
  getsockname(listener, (void*)&address, &size);
  printf("%d\n", ntohs(address.sin_port));
  fflush(stdout);
  for (pthread_t thread;;) {
    const long client = accept(listener, NULL, NULL);
    if (client >= 0 && pthread_create(&thread, NULL, serve, (void*)client) == 0)
      pthread_detach(thread);
  }
}
