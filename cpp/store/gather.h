// Cached ranges, copied from a mapping of the file without a system call for each.
//
// A plain memcpy would die of SIGBUS if the file shrank, so the copy runs under a guard. Where
// there can be none, `pread` does the work.
#pragma once

#include "convert/box.h"
#include "store/backend.h"
#include "store/warmth.h"

namespace h5feed {

// False off Linux.
bool can_gather();

// Delivers ranges from `begin` on, if a mapping is the faster way to, and returns how many. It
// stops when anything at all goes wrong, and when the pages turn out not to be cached.
int64_t gather(OpenFile& file, const Range* begin, const Range* end, Warmth& warmth);

}  // namespace h5feed
