// Checks the CRC-32 of a stored zip member. It covers the npy header and then the array, so the
// array's `kChunkCount` holds the CRC of the header in its upper half, and the member's in its
// lower.
#pragma once

#include "plan/layout.h"
#include "runtime/error.h"

namespace h5feed {

// Throws unless the site's array is intact. It reads the array, unless `whole` holds its bytes.
void check_crc(const Table& table, Site site, Bytes whole = {});

}  // namespace h5feed
