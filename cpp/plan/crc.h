// Checks the CRC-32 of a stored zip member. It covers the npy header and then the array, so the
// array's `kChunkCount` holds the CRC of the header in its upper half, and the member's in its
// lower.
#pragma once

#include "plan/layout.h"
#include "runtime/error.h"

namespace h5feed {

// Both throw `damaged` for a member that does not match, and note those that do. The first takes
// its bytes, and the second reads them.
void check_crc(const Table& table, Site site, Bytes whole);
void check_crcs(const Table& table, View<int32_t> arrays, bool direct);

}  // namespace h5feed
