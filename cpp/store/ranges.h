// Moves ranges from files to the output.
#pragma once

#include "convert/box.h"
#include "runtime/error.h"
#include "store/files.h"
#include "store/warmth.h"

namespace h5feed {

// Reads the ranges, which it may reorder, and then checks that each file is unchanged. Ranges of
// one file should be next to each other.
void read_ranges(Files& files, Range* begin, Range* end, Warmth& warmth, int64_t table);

// The same for consecutive bytes of the site's file. With no bytes, it only checks the file.
void read_one(Files& files, Site site, int64_t offset = 0, Bytes out = {});

}  // namespace h5feed
