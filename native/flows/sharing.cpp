#include "flows/sharing.hpp"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace ringway::flows {
namespace {

// Flows that should end together differ by rounding errors. Ending them one by one would cost an
// update of the rates for each, so a flow that lacks at most this fraction of its size ends with
// the first.
constexpr double kRounding = 1e-11;

constexpr auto kLater = [](const auto& a, const auto& b) { return a.time > b.time; };

template <class T>
Id append(std::vector<T>& all, T one) {
  if (all.size() >= static_cast<size_t>(std::numeric_limits<Id>::max())) {
    throw std::length_error("the simulation is too large");
  }
  all.push_back(std::move(one));
  return static_cast<Id>(all.size() - 1);
}

}  // namespace

double Sharing::Flow::remaining_at(double now) const {
  return now > since ? std::max(remaining - rate * (now - since), 0.0) : remaining;
}

void Sharing::EndEvent::cover(const Flow& one) {
  if (one.rate == 0) return;
  time = std::min(time, one.since + one.remaining / one.rate);
  early = std::min(early, one.since + (one.remaining - kRounding * one.size) / one.rate);
}

Id Sharing::add_link(double bandwidth, bool shared) {
  return append(links_, {.bandwidth = bandwidth, .shared = shared});
}

Id Sharing::add_route(std::span<const Id> links) {
  const auto is_shared = [&](Id id) { return links_.at(index(id)).shared; };
  const Route route{static_cast<uint32_t>(hops_.size()),
                    static_cast<uint32_t>(std::ranges::count_if(links, is_shared)),
                    static_cast<uint32_t>(links.size())};
  hops_.insert(hops_.end(), links.begin(), links.end());
  std::partition(hops_.begin() + route.begin, hops_.end(), is_shared);
  return append(routes_, route);
}

Id Sharing::add_flow(double size, Id route, int32_t priority) {
  return append(
      flows_,
      {.size = size, .remaining = size, .route = routes_.at(index(route)), .priority = priority});
}

std::span<const Id> Sharing::path(Id flow) const {
  const Route& route = flows_.at(index(flow)).route;
  return {hops_.data() + route.begin, route.all};
}

void Sharing::set_bandwidth(Id link, double bandwidth) {
  Link& changed = links_.at(index(link));
  changed.bandwidth = bandwidth;
  changed_from_ = kBottom;
  if (changed.shared) return touch(link);
  for (Id id = 0; index(id) < flows_.size(); ++id) {
    if (flow(id).moving && std::ranges::count(path(id), link) > 0) touched_flows_.push_back(id);
  }
}

void Sharing::start(Id flow, double now) {
  Flow& one = flows_[index(flow)];
  one.moving = true;
  one.since = now;
  changed_from_ = std::min(changed_from_, one.level());
  if (!std::exchange(one.listed, true)) {
    for (const Id id : shared_links(one)) link(id).flows.push_back(flow);
  }
  touched_flows_.push_back(flow);
}

void Sharing::stop(Id flow, double now) {
  Flow& one = flows_[index(flow)];
  changed_from_ = std::min(changed_from_, one.level());
  one.remaining = one.remaining_at(now);
  one.rate = 0;
  one.moving = false;
  one.seen = 0;
  for (const Id id : shared_links(one)) touch(id);
}

double Sharing::remaining(Id flow, double now) const {
  return flows_.at(index(flow)).remaining_at(now);
}

double Sharing::rate(Id flow, double now) {
  share(now);
  return flows_.at(index(flow)).rate;
}

double Sharing::load(Id link, double now) {
  share(now);
  double sum = 0;
  for (const Id id : links_.at(index(link)).flows) sum += flow(id).rate;
  return sum;
}

// End events

double Sharing::next_end(double now) {
  share(now);
  while (!end_events_.empty() && is_stale(end_events_.front())) {
    std::ranges::pop_heap(end_events_, kLater);
    end_events_.pop_back();
  }
  return end_events_.empty() ? kNever : end_events_.front().time;
}

void Sharing::collect_ended(double now, std::vector<Id>& ended) {
  const size_t first = ended.size();
  const auto consider = [&](Id id, Id bottleneck) {
    Flow& one = flow(id);
    EndEvent own;
    own.cover(one);
    if (one.bottleneck != bottleneck || own.early > now) return;
    one.remaining = 0;
    one.bottleneck = kEnded;  // so that it is not found twice
    ended.push_back(id);
  };
  while (next_end(now) < kNever && end_events_.front().early <= now) {
    std::ranges::pop_heap(end_events_, kLater);
    const EndEvent event = end_events_.back();
    end_events_.pop_back();
    if (event.link == kOwnLimit) {
      consider(event.flow, kOwnLimit);
    } else {
      for (const Id id : link(event.link).flows) consider(id, event.link);
    }
  }
  for (const Id id : std::span(ended).subspan(first)) stop(id, now);
}

bool Sharing::is_stale(const EndEvent& event) {
  return event.sharing != (event.link == kOwnLimit ? flow(event.flow).seen : link(event.link).seen);
}

void Sharing::set(const EndEvent& event) {
  if (event.time == kNever) return;
  end_events_.push_back(event);
  std::ranges::push_heap(end_events_, kLater);
  if (end_events_.size() < compact_at_) return;
  std::erase_if(end_events_, [&](const EndEvent& any) { return is_stale(any); });
  std::ranges::make_heap(end_events_, kLater);
  compact_at_ = 4 * (end_events_.size() + 1);
}

// Updating the rates

void Sharing::touch(Id id) {
  if (std::exchange(link(id).seen, sharing_) != sharing_) touched_links_.push_back(id);
}

void Sharing::share(double now) {
  if (touched_links_.empty() && touched_flows_.empty()) return;
  gather(now);
  const auto priority = [&](Id id) { return flow(id).priority; };
  if (!std::ranges::is_sorted(affected_, std::greater{}, priority)) {
    std::ranges::sort(affected_, std::greater{},
                      [&](Id id) { return std::pair(priority(id), id); });
  }
  for (auto first = affected_.begin(); first != affected_.end();) {
    const auto last = std::ranges::upper_bound(first, affected_.end(), priority(*first),
                                               std::greater{}, priority);
    fill({first, last});
    first = last;
  }
  ++sharing_;
  changed_from_ = kTop;
}

// Finds the flows whose rates may change.
void Sharing::gather(double now) {
  affected_.clear();
  for (const Id id : touched_flows_) {
    if (flow(id).moving) add_affected(id, now);
  }
  for (size_t next = 0; next < touched_links_.size(); ++next) {  // the loop adds to it
    const Id crossed = touched_links_[next];
    std::erase_if(link(crossed).flows, [&](Id id) {
      Flow& one = flow(id);
      // Flows whose bottleneck is this link need a new end event, whatever their level.
      if (one.moving && (one.level() >= changed_from_ || one.bottleneck == crossed))
        add_affected(id, now);
      one.listed = one.moving;
      return !one.moving;
    });
  }
  for (const Id id : touched_links_) {
    double kept = 0;
    for (const Id crossing : link(id).flows) kept += flow(crossing).rate;
    link(id).left = link(id).bandwidth - kept;
  }
  touched_links_.clear();
  touched_flows_.clear();
}

inline void Sharing::add_affected(Id id, double now) {
  Flow& one = flow(id);
  if (std::exchange(one.seen, sharing_) == sharing_) return;
  one.remaining = one.remaining_at(now);
  one.since = now;
  one.rate = 0;
  one.fixed = false;
  affected_.push_back(id);
  for (const Id crossed : shared_links(one)) touch(crossed);
}

// The lowest bandwidth among the flow's links that are not shared.
double Sharing::own_limit(const Flow& one) {
  double limit = kNever;
  for (uint32_t hop = one.route.shared; hop < one.route.all; ++hop) {
    limit = std::min(limit, link(hops_[one.route.begin + hop]).bandwidth);
  }
  return limit;
}

// Raises the rates of the flows of one priority together. Whenever a link is saturated, the rates
// of its flows are fixed.
void Sharing::fill(std::span<const Id> alike) {
  shares_.clear();
  limits_.clear();
  for (const Id id : alike) {
    const Flow& one = flow(id);
    for (const Id crossed : shared_links(one)) {
      if (link(crossed).unfixed++ == 0) shares_.emplace_back(0, crossed);
    }
    const double limit = own_limit(one);
    if (limit < kNever || one.route.shared == 0) limits_.emplace_back(limit, id);
  }
  for (auto& [share, id] : shares_) share = link(id).left / link(id).unfixed;
  std::ranges::make_heap(shares_, std::greater{});
  std::ranges::sort(limits_, std::greater{});

  while (!shares_.empty() || !limits_.empty()) {
    if (shares_.empty() || (!limits_.empty() && limits_.back().first <= shares_.front().first)) {
      const auto [limit, id] = limits_.back();
      limits_.pop_back();
      if (flow(id).fixed) continue;
      fix(flow(id), limit, kOwnLimit);
      EndEvent event{.sharing = sharing_, .flow = id};
      event.cover(flow(id));
      set(event);
      continue;
    }
    std::ranges::pop_heap(shares_, std::greater{});
    auto& [share, id] = shares_.back();
    const Link& fullest = link(id);
    // A link's share only grows as others fill, so it is brought up to date only here.
    if (fullest.unfixed > 0 && fullest.left / fullest.unfixed > share) {
      share = fullest.left / fullest.unfixed;
      std::ranges::push_heap(shares_, std::greater{});
      continue;
    }
    if (fullest.unfixed > 0) saturate(id, flow(alike[0]).priority);
    shares_.pop_back();
  }
}

void Sharing::saturate(Id id, int32_t priority) {
  Link& full = link(id);
  // Bandwidth that is left only by rounding errors counts as zero.
  const double rate = full.left > kRounding * full.bandwidth ? full.left / full.unfixed : 0;
  EndEvent event{.sharing = sharing_, .link = id};
  for (const Id crossing : full.flows) {
    Flow& one = flow(crossing);
    if (one.fixed || one.priority != priority) continue;
    fix(one, rate, id);
    event.cover(one);
  }
  full.left = 0;
  set(event);
}

inline void Sharing::fix(Flow& one, double rate, Id bottleneck) {
  one.fixed = true;
  one.rate = rate;
  one.bottleneck = bottleneck;
  for (const Id id : shared_links(one)) {
    link(id).left -= rate;
    --link(id).unfixed;
  }
}

}  // namespace ringway::flows
