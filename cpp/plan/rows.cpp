#include "plan/rows.h"

#include "plan/crc.h"

namespace h5feed {

void read_rows(const Table& table, int64_t number, int64_t start, Bytes out) {
  require(number >= 0 && number < table.count(), "no such array");
  const int64_t* array = table.array(number);
  const Encoding& encoding = table.encoding(array);
  const int64_t size = block_size(encoding, array + kShape);
  require(encoding.storage == Storage::contiguous && !encoding.fortran && start + out.size <= size,
          "these are not rows of a contiguous array");
  const Site site{array[kFile], number, table.id};
  read_one(*table.files, site, array[kOffset] + start, out);
  if (table.awaits_crc(number) && out.size == size) check_crc(table, site, out);
}

}  // namespace h5feed
