#include "flows/timeline.hpp"

#include <algorithm>
#include <stdexcept>

namespace ringway::flows {

Id Timeline::add(double size, Id route, int32_t priority, double start, double latency) {
  const Id id = sharing.add_flow(size, route, priority);
  flows_.push_back({.due = start, .latency = latency});
  return id;
}

void Timeline::add_dependency(Id flow, Id on) {
  Flow& dependent = this->flow(flow);
  Flow& dependency = this->flow(on);
  if (Sharing::index(flow) < examined_) throw std::invalid_argument("the flow may have started");
  if (dependency.stage == Stage::kCancelled) return cancel(flow);
  if (dependency.stage == Stage::kFinished) return;
  ++dependent.awaited;
  dependents_.push_back({flow, dependency.first_dependent});
  dependency.first_dependent = static_cast<Id>(dependents_.size() - 1);
}

std::vector<Id> Timeline::dependencies(Id flow) const {
  std::vector<Id> unfinished;
  for (Id id = 0; Sharing::index(id) < flows_.size(); ++id) {
    const Flow& dependency = flows_[Sharing::index(id)];
    for (Id at = dependency.first_dependent; at >= 0; at = dependents_[Sharing::index(at)].next) {
      const bool is_edge = dependents_[Sharing::index(at)].flow == flow;
      if (is_edge && dependency.stage != Stage::kFinished) unfinished.push_back(id);
    }
  }
  return unfinished;
}

// Continues with a flow whose dependencies have all finished.
void Timeline::release(Id id) {
  Flow& one = flow(id);
  if (one.due > now) return timers_.emplace(one.due, id);
  one.stage = Stage::kAwaitingAdmission;
  return one.needs_admission ? notices_.push_back(id) : admit(id);
}

void Timeline::admit(Id id) {
  Flow& one = flow(id);
  if (one.stage != Stage::kAwaitingAdmission) return;
  one.began = std::min(one.began, now);
  if (one.latency == 0) return move(id);
  one.stage = Stage::kLatent;
  timers_.emplace(one.due = now + one.latency, id);
}

void Timeline::move(Id id) {
  flow(id).stage = Stage::kMoving;
  flow(id).latency = 0;
  sharing.start(id, now);
}

void Timeline::hold(Id id) {
  Flow& one = flow(id);
  one.needs_admission = true;
  if (one.stage == Stage::kLatent) one.latency = one.due - now;
  if (one.stage == Stage::kMoving) sharing.stop(id, now);
  if (one.stage == Stage::kLatent || one.stage == Stage::kMoving)
    one.stage = Stage::kAwaitingAdmission;
}

void Timeline::cancel(Id id) {
  for (std::vector<Id> to_cancel{id}; !to_cancel.empty();) {
    const Id next = to_cancel.back();
    to_cancel.pop_back();
    const Flow& one = flow(next);
    if (one.stage >= Stage::kFinished) continue;
    if (one.stage == Stage::kMoving) sharing.stop(next, now);
    end(next, Stage::kCancelled);
    for (Id at = one.first_dependent; at >= 0; at = dependents_[Sharing::index(at)].next) {
      to_cancel.push_back(dependents_[Sharing::index(at)].flow);
    }
  }
}

void Timeline::end(Id id, Stage how) {
  Flow& one = flow(id);
  one.stage = how;
  one.ended = now;
  ++ended;
  if (one.watched) notices_.push_back(id);
}

void Timeline::finish(Id id) {
  end(id, Stage::kFinished);
  for (Id at = flow(id).first_dependent; at >= 0; at = dependents_[Sharing::index(at)].next) {
    const Id dependent = dependents_[Sharing::index(at)].flow;
    Flow& one = flow(dependent);
    if (--one.awaited == 0 && one.stage == Stage::kPending) release(dependent);
  }
}

void Timeline::fire_timers() {
  while (!timers_.empty() && timers_.top().first <= now) {
    const Timer timer = timers_.top();
    timers_.pop();
    if (is_stale(timer)) continue;
    flow(timer.second).stage == Stage::kLatent ? move(timer.second) : release(timer.second);
  }
}

bool Timeline::is_stale(const Timer& timer) const {
  const Flow& one = flows_[Sharing::index(timer.second)];
  return one.due != timer.first || (one.stage != Stage::kPending && one.stage != Stage::kLatent);
}

double Timeline::next_instant() {
  while (!timers_.empty() && is_stale(timers_.top())) timers_.pop();
  // A timer that is due comes first, so that the rates are updated once for all such flows.
  const double timer = timers_.empty() ? kNever : timers_.top().first;
  return timer <= now ? now : std::max(now, std::min(timer, sharing.next_end(now)));
}

bool Timeline::run(double until, size_t instants) {
  for (; examined_ < flows_.size(); ++examined_) {
    const Flow& one = flows_[examined_];
    if (one.stage == Stage::kPending && one.awaited == 0) release(static_cast<Id>(examined_));
  }
  for (; notices_.empty() && instants > 0; --instants) {
    const double next = next_instant();
    if (next == kNever && until == kNever) return true;
    ending_.clear();
    // Collect ended flows at `until` too. A flow that lacks only a rounding error must end before
    // its link fails at that time.
    if (timers_.empty() || timers_.top().first > now) {
      sharing.collect_ended(now = std::min(next, std::max(now, until)), ending_);
    }
    if (next > now && ending_.empty()) return true;
    std::ranges::sort(ending_);
    for (const Id id : ending_) finish(id);
    fire_timers();
  }
  return false;
}

}  // namespace ringway::flows
