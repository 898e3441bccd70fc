#include "engine/watch.hpp"

#include <algorithm>

#include "engine/collective.hpp"

namespace ringway {
namespace {

// All in seconds.
constexpr double kInquiryInterval = 0.2;
// How long a group that has lost a member may wait for its other members. They may be finishing a
// collective that the lost one had done with.
constexpr double kDoomedPatience = 0.2;
// A longer gap between ticks means that this process was not running, and perhaps the whole job.
constexpr double kLongestTick = 0.1;

Cause cause_of(Presence presence) {
  switch (presence) {
    case Presence::kRaised:
      return Cause::kRaised;
    case Presence::kFenced:
      return Cause::kSilent;
    case Presence::kLeft:
      return Cause::kLeft;
    default:
      return Cause::kCrashed;
  }
}

}  // namespace

Watch::Watch(Transport& transport, Outbox& outbox, Messages& messages, const Config& config)
    : transport_(transport),
      outbox_(outbox),
      messages_(messages),
      config_(config),
      vitals_(static_cast<size_t>(config.peers)) {}

std::vector<Peer> Watch::look(double elapsed) {
  elapsed = std::min({elapsed, kLongestTick, config_.heartbeat_timeout / 4});
  std::vector<Peer> gone;
  for (Peer peer = 0; peer < static_cast<Peer>(vitals_.size()); ++peer) {
    Vitals& vitals = vitals_[static_cast<size_t>(peer)];
    if (peer == config_.self || vitals.presence != Presence::kHere) continue;
    const uint64_t pulse = transport_.pulse(peer);
    // No pulse yet: it is still starting, which the rendezvous watches over.
    vitals.silence = pulse == vitals.pulse && pulse != 0 ? vitals.silence + elapsed : 0;
    vitals.pulse = pulse;
    if (vitals.silence > config_.heartbeat_timeout) transport_.fence(peer);
    vitals.presence = transport_.presence(peer);
    if (vitals.presence != Presence::kHere) gone.push_back(peer);
  }
  return gone;
}

void Watch::note_departures(Context& context) {
  // One cause is told: a rank that raised may only have been told of one that crashed.
  for (const Presence how :
       {Presence::kCrashed, Presence::kFenced, Presence::kRaised, Presence::kLeft}) {
    std::vector<int32_t> ranks;
    for (int rank = 0; rank < context.size(); ++rank) {
      const Member& member = context.member(rank);
      if (vitals_[static_cast<size_t>(member.peer)].presence != how) continue;
      if (how != Presence::kLeft || !member.left) ranks.push_back(rank);
    }
    if (ranks.empty()) continue;
    if (!context.doom) context.doom = make_fault({.cause = cause_of(how)}, std::move(ranks));
    return;
  }
}

FaultPtr Watch::missing(Context& context, uint32_t number) {
  if (context.doom) {
    for (const int rank : context.doom->ranks) {
      const Stream& stream = context.member(rank).streams[0];
      if (!stream.head || before(stream.tail->header.number, number)) return context.doom;
    }
  }
  std::vector<int32_t> ranks = context.absent_from(number);
  std::erase_if(ranks, [&](int rank) { return !context.member(rank).left; });
  return ranks.empty() ? nullptr : make_fault({.cause = Cause::kLeft}, std::move(ranks));
}

FaultPtr Watch::examine(Context& context, double elapsed) {
  if (context.broken) return context.broken;
  if (FaultPtr mismatch = context.audit()) return mismatch;
  const bool moved = std::exchange(context.moved, false);
  if (context.pending == 0 || moved) {
    context.stalled = 0;
  } else {
    context.stalled += std::min(elapsed, kLongestTick);
  }

  const Collective* const running = context.running;
  if (context.doom && context.stalled > 0) {
    const bool needed = std::ranges::any_of(context.doom->ranks, [&](int rank) {
      return (running != nullptr && running->blocked_on == rank) || messages_.awaits(context, rank);
    });
    if (needed || context.stalled > kDoomedPatience) return context.doom;
  }

  // Messages that flow meanwhile must not hide a stalled collective, so it has a clock of its own.
  const bool waits = running != nullptr || (context.closing != nullptr && context.issued > 0);
  const uint32_t number = running != nullptr ? running->number : context.issued - 1;
  const bool still = waits && std::exchange(context.watched, number) == number;
  context.unasked = still ? context.unasked + elapsed : 0;
  if (context.unasked > std::min(kInquiryInterval, config_.timeout / 4)) {
    context.unasked = 0;
    inquire(context, number);
  }
  return nullptr;
}

void Watch::inquire(Context& context, uint32_t number) {
  Header inquiry{.context = context.id, .number = number, .type = FrameType::kInquiry};
  inquiry.call = context.running != nullptr ? context.running->call : context.last_call();
  for (const int rank : context.absent_from(number)) {
    Member& member = context.member(rank);
    // One at a time, or they would pile up for a member that is suspended.
    if (!std::exchange(member.asked, true)) outbox_.send(member.peer, inquiry);
  }
}

void Watch::say_farewell(Context& context) {
  Header farewell{.context = context.id, .number = context.issued, .type = FrameType::kFarewell};
  farewell.call = context.last_call();
  for (const Member& member : context.members) {
    if (member.peer != config_.self) outbox_.send(member.peer, farewell);
  }
}

FaultPtr Watch::on_frame(Context& context, int from, const Header& header) {
  Member& member = context.member(from);
  const bool inquiry = header.type == FrameType::kInquiry;
  const uint32_t reached = inquiry ? header.number + 1 : header.number;
  if (before(member.reached, reached)) member.reached = reached;
  if (header.type == FrameType::kReport) {
    member.asked = false;
    return nullptr;
  }

  if (header.call.kind != Kind::kForgotten) member.claim = {reached - 1, header.call};
  if (FaultPtr mismatch = context.audit()) return mismatch;
  outbox_.send(member.peer,
               {.context = context.id, .number = context.issued, .type = FrameType::kReport});
  if (inquiry) return nullptr;

  member.left = true;
  ++context.leavers;
  messages_.on_farewell(context, from);
  const bool needed = context.newest != nullptr && !before(context.newest->number, reached);
  return needed ? make_fault({.cause = Cause::kLeft}, {from}) : nullptr;
}

}  // namespace ringway
