// Timeline is the simulator's event loop, which takes flows through virtual time.
//
// A flow waits for its start time and its dependencies, then for its latency, and then moves at the
// rate that Sharing gives it. A flow can also be made to wait for admission, so that Python decides
// any other condition.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <queue>
#include <span>
#include <utility>
#include <vector>

#include "flows/sharing.hpp"

namespace ringway::flows {

enum class Stage : uint8_t {
  kPending,
  kAwaitingAdmission,
  kLatent,
  kMoving,
  kFinished,
  kCancelled
};

class Timeline {
 public:
  struct Flow {
    double due;      // its start time; in kLatent, the time at which it begins to move
    double latency;  // the latency that it has yet to wait out
    double began = kNever;
    double ended = kNever;
    Id first_dependent = -1;  // the head of its list in `dependents_`
    // How many of its dependencies have not finished.
    uint32_t awaited = 0;
    Stage stage = Stage::kPending;
    bool needs_admission = false;  // it waits for `admit` before it moves
    bool watched = false;          // `take_notices` reports its end
  };

  Id add(double size, Id route, int32_t priority, double start, double latency);
  // Makes `flow` wait for `on`. `flow` must have been added since the last `run`.
  void add_dependency(Id flow, Id on);
  Flow& flow(Id id) { return flows_.at(Sharing::index(id)); }
  [[nodiscard]] std::span<const Flow> flows() const { return flows_; }
  [[nodiscard]] std::vector<Id> dependencies(Id flow) const;

  void admit(Id id);
  // Makes a flow wait for `admit`, and keeps its progress. A flow that has not started yet will
  // wait when it is ready.
  void hold(Id id);
  // Cancels a flow and all flows that depend on it.
  void cancel(Id id);

  // Advances time by at most `instants` event times, no further than `until`, and not beyond a time
  // that produces notices. Returns whether it stopped because nothing more happens before `until`.
  bool run(double until, size_t instants);
  // Returns the flows that have begun to wait for admission, and the watched flows that have ended.
  std::vector<Id> take_notices() { return std::exchange(notices_, {}); }

  Sharing sharing;
  double now = 0;
  size_t ended = 0;  // how many flows have ended

 private:
  struct Dependent {
    Id flow;
    Id next;
  };
  using Timer = std::pair<double, Id>;

  void release(Id id);
  void move(Id id);
  void end(Id id, Stage how);
  void finish(Id id);
  void fire_timers();
  [[nodiscard]] bool is_stale(const Timer& timer) const;
  double next_instant();

  std::vector<Flow> flows_;
  std::vector<Dependent> dependents_;
  size_t examined_ = 0;  // flows that `run` has seen
  std::priority_queue<Timer, std::vector<Timer>, std::greater<>> timers_;
  std::vector<Id> notices_;
  std::vector<Id> ending_;
};

}  // namespace ringway::flows
