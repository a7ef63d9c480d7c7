#include "runtime/overlap.h"

#include <atomic>

#include "runtime/fork.h"
#include "runtime/pool.h"

namespace h5feed {
namespace {

constexpr size_t kWaitingTasks = 32, kRemoteTasks = 128;

std::atomic<size_t> most_permits{1};

struct Shared {
  Pool pool;
  std::mutex mutex;
  std::condition_variable freed;
  size_t permits = 0;
};

}  // namespace

void overlap(size_t count, size_t depth, const std::function<void(size_t)>& body) {
  if (count == 0) return;
  if (count == 1) return body(0);
  std::vector<Task> list;
  list.reserve(count);
  for (size_t i = 0; i < count; ++i) list.push_back([&body, i] { body(i); });
  const auto tasks = std::make_shared<Tasks>(std::move(list));
  const Traffic before = traffic;
  process_local<Shared>().pool.submit(tasks, depth);
  while (tasks->work()) continue;
  while (!tasks->done(std::chrono::seconds(1))) continue;
  traffic = before + tasks->cost().traffic;
  tasks->rethrow();
}

bool start_waiting(std::shared_ptr<Tasks> tasks, size_t cores, bool is_remote) {
  most_permits = cores;
  return process_local<Shared>().pool.submit(std::move(tasks),
                                             is_remote ? kRemoteTasks : kWaitingTasks);
}

CorePermit::CorePermit() {
  Shared& shared = process_local<Shared>();
  std::unique_lock<std::mutex> lock(shared.mutex);
  shared.freed.wait(lock, [&] { return shared.permits < most_permits; });
  ++shared.permits;
}

CorePermit::~CorePermit() {
  Shared& shared = process_local<Shared>();
  const std::lock_guard<std::mutex> lock(shared.mutex);
  --shared.permits;
  shared.freed.notify_one();
}

}  // namespace h5feed
