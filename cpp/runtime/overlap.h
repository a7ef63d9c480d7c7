// Keeps many slow requests in flight, on threads that mostly sleep. Their number follows the
// storage, while that of the threads that decode follows the cores.
#pragma once

#include <memory>

#include "runtime/tasks.h"

namespace h5feed {

// Calls `body` with each number below `count`, and returns when all calls have ended. The process
// has up to `depth` further threads for such calls. It throws the first error, and may be nested.
void overlap(size_t count, size_t depth, const std::function<void(size_t)>& body);

// Has those threads start on tasks that will mostly wait. Only `cores` of them may compute at once.
// Returns false if there is no thread.
bool start_waiting(std::shared_ptr<Tasks> tasks, size_t cores, bool is_remote);

// Lets only as many threads compute as there are cores for. Whoever holds one must not wait.
class CorePermit {
 public:
  CorePermit();
  CorePermit(const CorePermit&) = delete;
  CorePermit& operator=(const CorePermit&) = delete;
  ~CorePermit();
};

}  // namespace h5feed
