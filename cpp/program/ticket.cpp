#include "program/ticket.h"

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/gil.h"
#include "runtime/overlap.h"

namespace h5feed {
namespace {

// Below this cost, waking another thread takes longer than it saves.
constexpr int64_t kWorthSharing = 3 << 19;

}  // namespace

// Everything that running tasks may touch.
struct Ticket::State final : Tasks::Rounds {
  const uint64_t born = generation();
  std::shared_ptr<void> owners, work;
  std::list<Plan> plans;  // one for each round so far, until the last has ended
  std::shared_ptr<Tasks> tasks;
  Cost earlier;  // of the rounds before Python last did some reads
  std::atomic<bool> misfit{false};
  std::atomic<Pace> own_pace{Pace::quick}, *pace = &own_pace;
  Pace slowest = Pace::quick;
  bool ahead = false;
  std::weak_ptr<Pool> pool;
  size_t threads = 0;

  std::vector<Task> plan_round() override {
    std::vector<Task> round;
    while (round.empty() && plans.back().deferred().empty()) {
      const std::vector<Plan::Then>& following = plans.back().following();
      if (following.empty()) {
        pace->store(slowest, std::memory_order_relaxed);
        plans.clear();
        break;
      }
      Plan& plan = plans.emplace_back(misfit);
      for (const Plan::Then& then : following) then(plan);
      round = plan.tasks();
      slowest = std::max(slowest, plan.pace());
      if (plan.slow()) pace->store(slowest, std::memory_order_relaxed);
    }
    return round;
  }

  bool is_short() const override {
    return plans.back().cost() < kTaskCost && !plans.back().may_wait();
  }

  bool is_remote() const override { return plans.back().pace() == Pace::remote; }

  bool share_round(std::shared_ptr<Tasks> round) override {
    const Plan& plan = plans.back();
    return (ahead || plan.slow() || plan.cost() >= kWorthSharing) &&
           share(std::move(round), plan.pace(), true);
  }

  bool share(std::shared_ptr<Tasks> round, Pace its_pace, bool begun) {
    const bool remote = its_pace == Pace::remote;
    if (ahead && threads == 0 && !(remote && begun)) return false;
    if (its_pace != Pace::quick) return start_waiting(std::move(round), threads + 1, remote);
    const std::shared_ptr<Pool> helpers = pool.lock();
    return helpers && threads > 0 && helpers->submit(std::move(round), threads, begun);
  }
};

Ticket::Ticket(Plan::Then begin, std::shared_ptr<void> work, std::shared_ptr<void> owners,
               std::atomic<Pace>* pace)
    : state_(std::make_unique<State>()) {
  state_->owners = std::move(owners), state_->work = std::move(work);
  if (pace) state_->pace = pace;
  state_->plans.emplace_back(state_->misfit).then(std::move(begin));
  state_->tasks = std::make_shared<Tasks>(*state_);
}

Ticket::~Ticket() {
  if (state_->born == generation()) state_->tasks->cancel();
  abandoned().push_back(std::move(state_));
  release_abandoned();
}

// The GIL guards this list.
std::list<std::unique_ptr<Ticket::State>>& Ticket::abandoned() {
  static auto* const states = new std::list<std::unique_ptr<State>>;
  return *states;
}

void Ticket::release_abandoned() {
  std::list<std::unique_ptr<State>> ended;  // freeing an owner can abandon other tickets
  for (auto each = abandoned().begin(); each != abandoned().end();) {
    const auto current = each++;
    if ((*current)->born != generation() || (*current)->tasks->done()) {
      ended.splice(ended.end(), abandoned(), current);
    }
  }
  for (auto& each : ended) {
    if (each->born == generation()) continue;
    each->owners = nullptr;
    static_cast<void>(each.release());  // a thread of the parent may have been changing the rest
  }
}

void Ticket::start(const std::shared_ptr<Pool>& pool, size_t threads, bool ahead) {
  require(!state_->ahead, "the reads have started");
  state_->pool = pool, state_->threads = threads, state_->ahead = ahead;
  if (ahead) state_->share(state_->tasks, state_->pace->load(std::memory_order_relaxed), false);
}

const std::vector<Read>& Ticket::wait() {
  require(state_->born == generation(), "the reads were not started in this process");
  const std::shared_ptr<Tasks> tasks = state_->tasks;
  for (bool done = tasks->done(); !done;) {
    const std::shared_ptr<Pool> pool = state_->ahead ? state_->pool.lock() : nullptr;
    without_gil([&] {
      const auto deadline = std::chrono::steady_clock::now() + kCheckpointInterval;
      while (!done && std::chrono::steady_clock::now() < deadline) {
        // Going to sleep and being woken costs more than a small batch does. So while other threads
        // finish the last of these tasks, work on the batches that follow.
        if (tasks->work() || (done = tasks->done()) || (pool && pool->help())) continue;
        done = tasks->done(kCheckpointInterval);
      }
    });
    try {
      if (!done) attend_to_python();
    } catch (const std::exception&) {
      if (state_->ahead) throw;
      tasks->cancel();
      without_gil([&] {
        while (!tasks->done(kCheckpointInterval)) continue;
      });
      throw;
    }
  }
  tasks->rethrow();
  static const auto& none = *new std::vector<Read>;
  return state_->plans.empty() ? none : state_->plans.back().deferred();
}

void Ticket::resume() {
  require(state_->tasks->done() && !state_->plans.empty(), "no reads were left to Python");
  state_->tasks->rethrow();
  state_->plans.back().deferred().clear();
  state_->earlier = cost();
  state_->tasks = std::make_shared<Tasks>(*state_);
}

bool Ticket::misfit() const { return state_->misfit; }

Cost Ticket::cost() const {
  require(state_->tasks->done(), "the reads have not ended");
  const Cost &a = state_->earlier, &b = state_->tasks->cost();
  return {a.traffic + b.traffic, a.seconds + b.seconds, a.planning_seconds + b.planning_seconds};
}

}  // namespace h5feed
