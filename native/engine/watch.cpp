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

// A call that still waits for a member who has finished that number is not the call that it made.
FaultPtr passed_over(Context& context, const Collective& running) {
  if (running.stirred || running.blocked_on < 0) return nullptr;
  if (!context.member(running.blocked_on).has_finished(running.number)) return nullptr;
  Facts facts{.cause = Cause::kMismatch, .witness = context.rank, .number = running.number};
  facts.calls[0] = running.call;
  facts.calls[1].kind = Kind::kForgotten;
  return make_fault(facts, {running.blocked_on});
}

}  // namespace

Watch::Watch(Transport& transport, Outbox& outbox, Messages& messages, const Config& config)
    : transport_(transport), outbox_(outbox), messages_(messages), config_(config) {}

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

FaultPtr Watch::compare_counts(Context& context) {
  for (int rank = 0; rank < context.size(); ++rank) {
    const Member& them = context.member(rank);
    if (!them.left || them.reached == context.issued) continue;
    Facts facts{.cause = Cause::kMismatch, .witness = context.rank};
    if (before(them.reached, context.issued)) {
      const Call* const ours = context.recall(them.reached);
      facts.number = them.reached;
      facts.calls[0] = ours != nullptr ? *ours : Call{.kind = Kind::kForgotten};
      facts.calls[1].kind = Kind::kOmitted;
    } else if (them.has_finished(them.reached - 1) && !them.claims.empty()) {
      facts.number = them.claims.back().number;
      facts.calls[0].kind = Kind::kOmitted;
      facts.calls[1] = them.claims.back().call;
    } else {
      continue;  // that member still waits for this rank, and so raises an error itself
    }
    return make_fault(facts, {rank});
  }
  return nullptr;
}

FaultPtr Watch::examine(Context& context, double elapsed) {
  context.age();
  if (context.broken) return context.broken;
  if (FaultPtr mismatch = context.audit()) return mismatch;
  const bool moved = std::exchange(context.moved, false);
  if (context.pending == 0 || moved) {
    context.stalled = 0;
  } else {
    context.stalled += elapsed;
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
  return running != nullptr ? passed_over(context, *running) : nullptr;
}

void Watch::inquire(Context& context, uint32_t number) {
  Header inquiry{.context = context.id, .number = number, .type = FrameType::kInquiry};
  inquiry.call = context.running != nullptr ? context.running->call : context.last_call();
  // Asking all would connect every pair whenever a rank is slow, so that waits until it is nearly
  // time to name the absent. Calls still get compared all along the connections that there are.
  const bool all = context.stalled > std::min(config_.timeout, config_.warn_after) / 3;
  const auto ask = [&](Member& member) {
    // One at a time, or they would pile up for a member that is suspended.
    if (!std::exchange(member.asked, true)) outbox_.send(member.peer, inquiry);
  };
  for (const int rank : context.absent_from(number)) {
    Member& member = context.member(rank);
    if (all || context.is_beside(rank) || transport_.in_touch(member.peer)) ask(member);
  }
  // That this one is known to have come so far does not mean that it made the same call.
  if (context.running != nullptr && context.running->blocked_on >= 0) {
    ask(context.member(context.running->blocked_on));
  }
}

void Watch::report(Context& context, Peer to) {
  Header report{.context = context.id, .number = context.issued, .type = FrameType::kReport};
  report.finished = context.finished();
  outbox_.send(to, report);
}

void Watch::sign_off(Context& context) {
  if (context.confirmed == context.issued) return;  // all have made the same calls
  for (const Member& member : context.members) {
    if (member.peer != config_.self) report(context, member.peer);
  }
}

void Watch::say_farewell(Context& context) {
  // A refused call has sent no frame that a late member could compare with its own call.
  const auto unconfirmed =
      std::min<size_t>(context.issued - context.confirmed, context.history.size());
  for (auto number = static_cast<uint32_t>(context.issued - unconfirmed); number != context.issued;
       ++number) {
    Header inquiry{.context = context.id, .number = number, .type = FrameType::kInquiry};
    inquiry.call = *context.recall(number);
    if (inquiry.call.kind == Kind::kRefused) tell_all(context, inquiry);
  }
  Header farewell{.context = context.id, .number = context.issued, .type = FrameType::kFarewell};
  farewell.call = context.last_call();
  tell_all(context, farewell);
}

void Watch::tell_all(Context& context, const Header& header) {
  for (const Member& member : context.members) {
    if (member.peer != config_.self) outbox_.send(member.peer, header);
  }
}

FaultPtr Watch::on_frame(Context& context, int from, const Header& header) {
  Member& member = context.member(from);
  const bool inquiry = header.type == FrameType::kInquiry;
  const uint32_t reached = inquiry ? header.number + 1 : header.number;
  if (before(member.reached, reached)) member.reached = reached;
  if (header.type == FrameType::kReport) {
    member.asked = false;
    member.finished = header.finished;
    return nullptr;
  }

  const bool repeated = !member.claims.empty() && member.claims.back().number == reached - 1;
  if (header.call.kind != Kind::kForgotten && !repeated) {
    member.claims.push_back({reached - 1, header.call});
  }
  if (FaultPtr mismatch = context.audit()) return mismatch;
  report(context, member.peer);
  if (inquiry) return nullptr;

  member.left = true;
  ++context.leavers;
  messages_.on_farewell(context, from);
  const bool needed = context.newest != nullptr && !before(context.newest->number, reached);
  return needed ? make_fault({.cause = Cause::kLeft}, {from}) : nullptr;
}

}  // namespace ringway
