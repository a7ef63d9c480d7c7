// Each process has one thread that makes all its HTTP requests, over connections that it keeps. It
// never enters Python, and leaves when it has been idle for a while.
#pragma once

#include "http/transfer.h"

namespace h5feed {

// The path is that of a library that links to libcurl. Call it before any request.
void load_curl(const std::string& path);
const char* describe_failure(int failure);

// The transfers that one thread has in flight. Once it is destroyed, none of them writes any more.
class Transfers {
 public:
  Transfers();
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // The caller must leave the transfer alone until `next` has returned it.
  void start(std::shared_ptr<Transfer> transfer);
  // Waits for any one of them to end, with a checkpoint now and then.
  std::shared_ptr<Transfer> next();

  struct Inbox;

 private:
  const std::shared_ptr<Inbox> inbox_;
  Clock::time_point last_checkpoint_ = Clock::now();
};

}  // namespace h5feed
