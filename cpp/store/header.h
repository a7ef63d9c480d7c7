// Reads an HDF5 object header, which is all that HDF5 knows of a dataset. It only spares indexing
// calls into HDF5: whenever it gives no answer, HDF5 is asked instead.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/bytes.h"

namespace h5feed {

struct PlainHeader {
  // The messages, without the three numbers below, and without attributes, times and free space.
  std::string rest;
  std::vector<uint64_t> shape;
  uint64_t address = 0, size = 0;  // of the data, if it is contiguous
};

// Returns nothing if an attribute may have a name whose lookup3 hash is in `names`, or if the
// header is damaged, very large or of an unknown kind. The file's addresses must take eight bytes.
std::optional<PlainHeader> plain_header(int descriptor, int64_t base, uint64_t address,
                                        View<int64_t> names);

}  // namespace h5feed
