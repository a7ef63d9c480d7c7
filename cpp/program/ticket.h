// A ticket stands for reads that finish together, in however many rounds.
#pragma once

#include "plan/plan.h"
#include "runtime/pool.h"

namespace h5feed {

// All its methods are called with the GIL held, and only `wait` releases it.
class Ticket {
 public:
  // `begin` plans the first round, on whichever thread gets to it. The tasks may change `work`, and
  // use the Python objects among `owners`, which is freed with the GIL held. `pace` remembers from
  // one ticket to the next whether the storage has made reads wait for long.
  Ticket(Plan::Then begin, std::shared_ptr<void> work, std::shared_ptr<void> owners,
         std::atomic<Pace>* pace = nullptr);
  // It cancels what has not started, and never waits.
  ~Ticket();

  // Lets so many of the pool's threads work on it. Unless that is `ahead` of `wait`, they only help
  // with large rounds.
  void start(const std::shared_ptr<Pool>& pool, size_t threads, bool ahead);
  // Works until all is done, or until Python has to do the reads that this returns. It calls
  // `attend_to_python` now and then. If that throws, a ticket that was started ahead runs on and
  // can be waited for again, and any other has stopped writing.
  const std::vector<Read>& wait();
  // Goes on, once Python has done those reads.
  void resume();

  // These are for a ticket that is done. The first says whether a value did not fit its cast.
  bool misfit() const;
  Cost cost() const;

  // Frees the dropped tickets whose last task has ended by now.
  static void release_abandoned();

 private:
  struct State;
  static std::list<std::unique_ptr<State>>& abandoned();

  std::unique_ptr<State> state_;
};

}  // namespace h5feed
