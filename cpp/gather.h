// Many small cached ranges in one system call.
//
// The kernel copies them out of a mapping of the file, by process_vm_writev to this same process.
// A plain memcpy would die of SIGBUS if the file shrank; the kernel reports an error instead.
#pragma once

#include "descriptor.h"
#include "range.h"
#include "warmth.h"

namespace h5feed {

// Above this, pread is as fast, and does not have to map each page first.
constexpr int64_t kMaxGathered = 256 << 10;

// False off Linux, and once the system has refused the call.
bool can_gather();

// Delivers ranges from `begin` on, and returns the first that it did not deliver. It stops when
// anything at all goes wrong, and when the pages turn out not to be cached.
const Range* gather(Descriptor& file, const Range* begin, const Range* end, std::byte* out,
                    Warmth& warmth);

}  // namespace h5feed
