// Sharing divides the bandwidth of links among the moving flows, max-min fairly within each
// priority, and finds when the next flow ends. Units are bytes and seconds.
//
// It uses progressive filling: priority by priority, it raises all rates together until links
// saturate. Adding or removing a flow changes nothing below the level at which that flow's rate is
// fixed. So an update recomputes rates only from the lowest level that has changed, and only for
// the flows that shared links connect to the change. All flows with the same bottleneck link have
// one rate, so they share one end event.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

namespace ringway::flows {

using Id = int32_t;  // of a link, a route or a flow; each kind is numbered from 0
inline constexpr double kNever = std::numeric_limits<double>::infinity();

class Sharing {
 public:
  // A link that is not shared gives every flow its whole bandwidth, which may be infinite.
  Id add_link(double bandwidth, bool shared);
  Id add_route(std::span<const Id> links);
  Id add_flow(double size, Id route, int32_t priority);

  // These changes take effect at `now`, which must never decrease.
  void set_bandwidth(Id link, double bandwidth);
  void start(Id flow, double now);
  void stop(Id flow, double now);

  // These first bring the rates up to date.
  double next_end(double now);
  double rate(Id flow, double now);
  double load(Id link, double now);
  // Stops the flows that end at `now`, and adds them to `ended`.
  void collect_ended(double now, std::vector<Id>& ended);

  [[nodiscard]] double remaining(Id flow, double now) const;
  [[nodiscard]] double size(Id flow) const { return flows_.at(index(flow)).size; }
  [[nodiscard]] std::span<const Id> path(Id flow) const;
  [[nodiscard]] size_t links() const { return links_.size(); }

  static size_t index(Id id) { return static_cast<size_t>(id); }

 private:
  static constexpr Id kOwnLimit = -1;  // the bottleneck of a flow that no shared link limits
  // The bottleneck of a flow that has ended.
  static constexpr Id kEnded = -2;

  // How far the filling has come: the negated priority, and the rate.
  using Level = std::pair<int64_t, double>;
  static constexpr Level kBottom{std::numeric_limits<int64_t>::min(), 0};
  static constexpr Level kTop{std::numeric_limits<int64_t>::max(), 0};

  struct Link {
    double bandwidth;
    bool shared;
    std::vector<Id> flows;  // stopped flows are removed at the next update
    uint64_t seen = 0;      // the number of the last update that included the link
    double left = 0;        // during an update, the bandwidth that is not assigned yet
    uint32_t unfixed = 0;   // during an update, the flows of the current priority with no rate yet
  };
  struct Route {
    uint32_t begin;  // in `hops_`, the shared links first
    uint32_t shared;
    uint32_t all;
  };
  struct Flow {
    double size;
    double remaining;  // at `since`
    double since = 0;
    double rate = 0;
    uint64_t seen = 0;
    Route route;
    int32_t priority;
    Id bottleneck = kOwnLimit;
    bool moving = false;
    bool listed = false;  // the flow is in the lists of its links
    bool fixed = false;

    [[nodiscard]] double remaining_at(double now) const;
    [[nodiscard]] Level level() const { return {-int64_t{priority}, rate}; }
  };
  // The end of the first flow whose bottleneck is `link`, or of one `flow` with kOwnLimit.
  struct EndEvent {
    double time = kNever;
    double early = kNever;  // from this time on, the remaining bytes are only rounding errors
    uint64_t sharing = 0;   // the event is stale once its link or flow has been in a later update
    Id link = kOwnLimit;
    Id flow = 0;

    // Moves the times forward to those of this flow, if it ends sooner.
    void cover(const Flow& one);
  };

  Link& link(Id id) { return links_[index(id)]; }
  Flow& flow(Id id) { return flows_[index(id)]; }
  [[nodiscard]] std::span<const Id> shared_links(const Flow& one) const {
    return {hops_.data() + one.route.begin, one.route.shared};
  }
  double own_limit(const Flow& one);
  void touch(Id id);
  void share(double now);
  void gather(double now);
  void add_affected(Id id, double now);
  void fill(std::span<const Id> alike);
  void saturate(Id id, int32_t priority);
  void fix(Flow& one, double rate, Id bottleneck);
  void set(const EndEvent& event);
  bool is_stale(const EndEvent& event);

  std::vector<Link> links_;
  std::vector<Route> routes_;
  std::vector<Id> hops_;
  std::vector<Flow> flows_;

  uint64_t sharing_ = 1;  // the number of the next update
  Level changed_from_ = kTop;
  std::vector<Id> touched_links_;
  std::vector<Id> touched_flows_;
  std::vector<EndEvent> end_events_;  // a heap
  size_t compact_at_ = 0;

  // Scratch space, kept between updates to avoid allocations.
  std::vector<Id> affected_;
  std::vector<std::pair<double, Id>> shares_;
  std::vector<std::pair<double, Id>> limits_;
};

}  // namespace ringway::flows
