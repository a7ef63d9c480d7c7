// The few parts of libcurl that the client uses. The library comes with pycurl's wheel, which has
// no headers, so they are declared here. libcurl never changes these numbers.
#pragma once

#include <cstdint>

#include "runtime/library.h"

namespace h5feed::curl {

struct Easy;
struct Multi;
struct List;

struct Message {
  int kind;
  Easy* easy;
  union {
    void* unused;
    int result;
  };
};

struct SocketKind {
  int family, type, protocol;
};

enum Option {
  kBodyData = 10001,
  kUrl = 10002,
  kUserAgent = 10018,
  kHeaders = 10023,
  kHeaderData = 10029,
  kCertificateFile = 10065,
  kCertificateFolder = 10097,
  kBodyFunction = 20011,
  kHeaderFunction = 20079,
  kOpenSocketFunction = 20163,
  kCloseSocketFunction = 20208,
  kNoBody = 44,
  kGet = 80,
  kHttpVersion = 84,
  kBufferSize = 98,
  kNoSignal = 99,
  kProtocols = 181,
  kKeepAlive = 213,
  kHideProxyHeaders = 265,
};
enum MultiOption {
  kMostIdleConnections = 6,
  kMostConnections = 13,
  kSocketData = 10002,
  kTimerData = 10005,
  kSocketFunction = 20001,
  kTimerFunction = 20004,
};
enum Info { kRedirectUrl = 0x100000 + 31, kRetryAfter = 0x600000 + 57 };
enum Result {
  kBadProtocol = 1,
  kBadUrl = 3,
  kUnknownHost = 6,
  kNotConnected = 7,
  kTimedOut = 28,
  kBadCertificate = 60,
  kBadCertificateFile = 77,
};
enum Event { kIn = 1, kOut = 2, kRemove = 4, kError = 4 };
constexpr long kHttp11 = 2, kHttpAndHttps = 3;
constexpr int kOnTimeout = -1;

inline Easy* (*easy_init)();
inline void (*easy_cleanup)(Easy*);
inline int (*easy_setopt)(Easy*, int, ...);
inline int (*easy_getinfo)(Easy*, int, ...);
inline const char* (*easy_strerror)(int);
inline Multi* (*multi_init)();
inline int (*multi_cleanup)(Multi*);
inline int (*multi_setopt)(Multi*, int, ...);
inline int (*multi_add_handle)(Multi*, Easy*);
inline int (*multi_remove_handle)(Multi*, Easy*);
inline int (*multi_socket_action)(Multi*, int socket, int events, int* running);
inline Message* (*multi_info_read)(Multi*, int* left);
inline List* (*slist_append)(List*, const char*);
inline void (*slist_free_all)(List*);

// pycurl has initialised the library by the time that it is imported.
inline void load(const Library& library) {
#define FIND(name) library.find("curl_" #name, name)
  FIND(easy_init), FIND(easy_cleanup), FIND(easy_setopt), FIND(easy_getinfo), FIND(easy_strerror);
  FIND(multi_init), FIND(multi_cleanup), FIND(multi_setopt), FIND(multi_add_handle);
  FIND(multi_remove_handle), FIND(multi_socket_action), FIND(multi_info_read);
  FIND(slist_append), FIND(slist_free_all);
#undef FIND
}

}  // namespace h5feed::curl
