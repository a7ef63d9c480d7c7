// Many small cached ranges, copied from a mapping of the file without a system call for each.
//
// A plain memcpy would die of SIGBUS if the file shrank, so the copy runs under a guard. Where
// there can be none, the kernel copies, by process_vm_writev to this process, and reports an error.
#pragma once

#include "convert/range.h"
#include "io/descriptor.h"
#include "io/warmth.h"
#include "plan/table.h"

namespace h5feed {

// Above this, pread is as fast, and does not have to map each page first.
constexpr int64_t kMaxGathered = 256 << 10;

// False off Linux, and once the system has refused to copy in place of the guard.
bool can_gather();

// Delivers ranges from `begin` on, and returns the first that it did not deliver. It stops when
// anything at all goes wrong, and when the pages turn out not to be cached.
const Range* gather(Descriptor& file, const Range* begin, const Range* end, Bytes out,
                    Warmth& warmth);

}  // namespace h5feed
