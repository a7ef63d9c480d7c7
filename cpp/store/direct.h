// Reads past the page cache, with many requests in flight.
//
// It uses Linux's older asynchronous calls, because containers often block io_uring. Where those
// are blocked too, threads make the requests.
#pragma once

#include "store/backend.h"

namespace h5feed {

constexpr int64_t kMostAlignment = 64 << 10;

// It is for files that are a `Descriptor`. It waits if the process has too many such queues.
std::unique_ptr<Queue> make_direct_queue();

}  // namespace h5feed
