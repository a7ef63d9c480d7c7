// Reads rows of CSR matrices. A row is made dense like a chunk, so any box can be copied from it.
#pragma once

#include "plan/plan.h"

namespace h5feed {

// It takes three rounds: the rows' offsets, their values and columns, and the copy. `read` must
// outlive them.
void add_sparse(Plan& plan, const SparseRead& read);

}  // namespace h5feed
