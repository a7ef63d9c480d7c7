// Memory for batches. Fresh memory costs a page fault for every page, so blocks are reused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace h5feed {

using Buffer = std::shared_ptr<std::byte>;

// Uninitialised memory, which comes back for reuse when its last owner dies. Any thread may call
// it.
Buffer take_buffer(int64_t size);

// A writable mapping of a file. Unlike Python's `mmap` it holds no descriptor, so a program can
// keep any number of batches.
Buffer map_shared(int descriptor, int64_t size);

}  // namespace h5feed
