#include "engine/engine.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <utility>

namespace ringway {
namespace {

using namespace std::chrono_literals;

// How long a rank that leaves waits to hear that the others made the same last call. One that
// comes later still finds a mismatch for itself, in the farewell.
constexpr double kLingerSeconds = 3.0;
// How long a rank that has failed waits for its last frames to be delivered. One that leaves in
// good order waits as long as the peer counts as alive.
constexpr auto kLastFrames = 1s;
// More than a transport can hold for us, in polls.
constexpr int kDrainPolls = 1024;
// The express reads only its own peers' frames. So one call in this many polls for the others'.
constexpr uint32_t kCallsPerPoll = 64;

// When one of these is done, every member must have called it.
constexpr bool hears_from_all(Kind kind) {
  return kind == Kind::kBarrier || kind == Kind::kAllreduce || kind == Kind::kAllgather ||
         kind == Kind::kReduceScatter || kind == Kind::kAlltoall;
}

}  // namespace

Engine::Engine(const Config& config, std::unique_ptr<Transport> transport)
    : config_(config),
      transport_(std::move(transport)),
      driver_(*transport_, *this, config_),
      outbox_(*transport_),
      runner_(*transport_, outbox_),
      express_(*transport_),
      messages_(*transport_, outbox_, driver_, config_),
      roster_(*transport_, outbox_, config_),
      watch_(*transport_, outbox_, messages_, config_),
      newsdesk_(outbox_) {
  driver_.start();
}

Engine::~Engine() { stop(Presence::kLeft, ""); }

std::shared_ptr<Context> Engine::open(uint64_t id, const std::vector<Peer>& peers) {
  const Driver::Visit visit(driver_);
  const auto is_near = [&](Peer peer) {
    return stopped_ || peer < 0 || peer >= config_.peers || transport_->is_near(peer);
  };
  auto context = std::make_shared<Context>(id, peers, config_, std::ranges::all_of(peers, is_near));
  if (stopped_) {
    context->fault = make_fault({.cause = Cause::kClosed});
  } else if (!contexts_.emplace(id, context).second) {
    throw std::invalid_argument("a group with this id is open");
  }
  roster_.note_departures(*context);
  porch_.let_in(id, *this);
  return context;
}

// Requests

bool Engine::start(Request& request) {
  const Driver::Visit visit(driver_);
  admit(request);
  return request.done;
}

[[gnu::flatten]] bool Engine::run_express(Request& request) {
  if (request.type != Request::Type::kCollective) return false;
  auto& collective = static_cast<Collective&>(request);
  if (!collective.plan.is_exchange || request.unpacker != nullptr || !driver_.idle() ||
      request.context.issued % kCallsPerPoll == 0 || !express_.send(collective)) {
    return false;
  }
  Express::Result result{};
  driver_.glance([&] {
    result = express_.receive(collective);
    return result != Express::Result::kWaiting;
  });
  if (result != Express::Result::kDone) return false;
  driver_.add(collective);
  conclude(collective);
  return true;
}

void Engine::admit(Request& request) {
  Context& context = request.context;
  driver_.add(request);
  if (context.fault) return driver_.finish(request, context.fault);
  if (context.closed) return driver_.finish(request, make_fault({.cause = Cause::kClosed}));
  switch (request.type) {
    case Request::Type::kCollective:
      return enqueue(static_cast<Collective&>(request));
    case Request::Type::kReceive:
      return messages_.start(static_cast<Receive&>(request));
    case Request::Type::kSend:
      if (!context.doom) return messages_.start(static_cast<Send&>(request));
      driver_.finish(request, context.doom);
      return revoke(context, context.doom);
    case Request::Type::kClosing:
      context.closed = true;
      context.closing = &static_cast<Closing&>(request);
      messages_.close(context, make_fault({.cause = Cause::kClosed}));
      return activate(context);
  }
}

void Engine::enqueue(Collective& collective) {
  Context& context = collective.context;
  if (!collective.sent) collective.number = context.record(collective.call);
  (context.running != nullptr ? context.newest->next : context.running) = &collective;
  context.newest = &collective;
  if (context.doom || context.leavers > 0) [[unlikely]] {
    FaultPtr fault = context.audit();
    if (!fault) fault = Watch::missing(context, collective.number);
    if (fault) return revoke(context, fault);
  }
  activate(context);
  advance(context);
}

void Engine::activate(Context& context) {
  if (!std::exchange(context.active, true)) active_.push_back(contexts_.at(context.id));
}

bool Engine::poll(Request& request) {
  const Driver::Visit visit(driver_);
  if (!request.done) driver_.step();
  return request.done;
}

bool Engine::wait(Request& request, Clock::duration limit) {
  const Driver::Visit visit(driver_);
  return driver_.wait(request, limit);
}

bool Engine::notify(Request& request, int eventfd) {
  const Driver::Visit visit(driver_);
  request.notify = eventfd;
  return request.done;
}

bool Engine::cancel(Receive& receive) {
  const Driver::Visit visit(driver_);
  const FaultPtr cancelled = make_fault({.cause = Cause::kCancelled});
  if (!receive.done) return messages_.withdraw(receive, cancelled);
  // It never had a message. That its source has left meanwhile is a race, and no error.
  const bool orphaned =
      !receive.matched && receive.fault && receive.fault->facts.cause == Cause::kLeft;
  if (orphaned) receive.fault = cancelled;
  return orphaned;
}

void Engine::abandon(Request& request, Cause why) {
  const Driver::Visit visit(driver_);
  if (request.done) return;
  Context& context = request.context;
  const FaultPtr fault =
      make_fault({.cause = why, .witness = context.rank},
                 why == Cause::kDeadline ? awaited_by(request) : std::vector{context.rank});
  const bool unseen = (request.type == Request::Type::kSend &&
                       messages_.withdraw(static_cast<Send&>(request), fault)) ||
                      (request.type == Request::Type::kReceive &&
                       messages_.withdraw(static_cast<Receive&>(request), fault));
  if (!unseen) revoke(context, fault);
}

std::vector<int32_t> Engine::awaited(Request& request) {
  const Driver::Visit visit(driver_);
  return request.done ? std::vector<int32_t>{} : awaited_by(request);
}

std::vector<int32_t> Engine::awaited_by(Request& request) {
  Context& context = request.context;
  if (request.type == Request::Type::kSend) return {static_cast<Send&>(request).to.rank};
  if (request.type == Request::Type::kReceive) {
    const int source = static_cast<Receive&>(request).wanted.rank;
    if (source != kAny) return {source};
  } else if (const Collective* const running = context.running) {
    std::vector<int32_t> absent = context.absent_from(running->number);
    if (absent.empty() && running->blocked_on >= 0) absent.push_back(running->blocked_on);
    return absent;
  }
  std::vector<int32_t> ranks;
  for (int rank = 0; rank < context.size(); ++rank) {
    const bool needed = request.type == Request::Type::kReceive || messages_.awaits(context, rank);
    if (needed && rank != context.rank && !context.member(rank).left) ranks.push_back(rank);
  }
  return ranks;
}

void Engine::refuse(Context& context) {
  const Driver::Visit visit(driver_);
  Call call{};
  call.kind = Kind::kRefused;
  if (!context.closed) context.record(call);
}

void Engine::interrupt(Context& context) {
  const Driver::Visit visit(driver_);
  revoke(context, make_fault({.cause = Cause::kInterrupted}, {context.rank}));
}

std::vector<Path> Engine::paths(Peer peer) {
  const Driver::Visit visit(driver_);
  if (stopped_ || peer < 0 || peer >= config_.peers) return {};
  transport_->touch(peer);
  return transport_->paths(peer);
}

// Progress

Context* Engine::find(uint64_t id) {
  if (recent_ == nullptr || recent_->id != id) {
    const auto found = contexts_.find(id);
    if (found == contexts_.end()) return nullptr;
    recent_ = found->second.get();
  }
  return recent_;
}

void Engine::on_frame(Peer from, const Header& header, Payload payload) {
  if (stopped_) return;
  Context* const context = find(header.context);
  // A stranger is one that healed in a way that the survivors never adopted.
  const int rank = context != nullptr ? context->rank_of(from) : -1;
  if (header.type == FrameType::kObituary) {
    roster_.on_obituary(from, header, payload);
  } else if (header.type == FrameType::kNote) {
    newsdesk_.on_note(from, header, payload);
  } else if (porch_.in_use() && porch_.hold(from, header, payload)) {
    // It comes again.
  } else if (header.type >= FrameType::kEager && header.type <= FrameType::kRefund) {
    return messages_.on_frame(rank >= 0 ? context : nullptr, from, header, payload);
  } else if (rank >= 0) {
    if (header.type < FrameType::kEager) return runner_.on_frame(*context, rank, header, payload);
    if (header.type == FrameType::kRevoke) {
      // Passed on, since its sender may not be connected to all, or live to tell them. But a rank
      // that hears itself called silent gives up, so only an accusation that we believe goes on.
      const auto told = std::make_shared<Fault>(Fault::decode({payload.data, payload.length}));
      if (told->facts.cause != Cause::kSilent || roster_.credible(from)) revoke(*context, told);
    } else if (const FaultPtr fault = watch_.on_frame(*context, rank, header)) {
      revoke(*context, fault);
    }
  }
  if (payload.lease != kNoLease) transport_->release(from, payload.lease);
}

bool Engine::progress() {
  bool moved = transport_->poll(*this);
  if (!outbox_.empty()) moved |= outbox_.push();
  for (const std::shared_ptr<Context>& context : active_) moved |= advance(*context);
  return messages_.push() || moved;
}

bool Engine::busy() const {
  return heeding_ || !outbox_.empty() || messages_.busy() || transport_->busy();
}

bool Engine::advance(Context& context) {
  const bool moved =
      context.running != nullptr && context.running->stirred && advance_running(context);
  return moved || (context.closing != nullptr && advance_closing(context));
}

bool Engine::advance_running(Context& context) {
  Collective* const collective = context.running;
  const Runner::Result result = runner_.advance(*collective);
  if (result == Runner::Result::kBlocked) return false;
  context.moved = collective->moved = true;
  if (result == Runner::Result::kMoved) return true;

  FaultPtr fault = runner_.take_fault();
  if (!fault && context.waiting_frames > 0) fault = context.audit();
  if (fault) {
    revoke(context, fault);
    return true;
  }
  if (collective->unpacker != nullptr && !collective->unpacker->step()) {
    return collective->stirred = true;
  }
  context.running = collective->next;
  if (context.running == nullptr) context.newest = nullptr;
  runner_.retire(*collective);
  conclude(*collective);
  return true;
}

void Engine::conclude(Collective& collective) {
  Context& context = collective.context;
  if (hears_from_all(collective.call.kind)) context.confirmed = collective.number + 1;
  if (collective.is_vote) {
    ++context.verdict.votes;
    std::memcpy(&context.verdict.tally, collective.output.base, sizeof context.verdict.tally);
  }
  driver_.finish(collective);
}

bool Engine::advance_closing(Context& context) {
  Closing& closing = *context.closing;
  if (!closing.said_farewell) {
    // The farewell must follow every envelope, and the answer to every offer that was accepted.
    if (context.unannounced > 0 || context.receiving > 0) return false;
    closing.said_farewell = true;
    watch_.say_farewell(context);
    return true;
  }
  if (context.pending > 1) return false;
  const auto left = [&](int rank) { return context.member(rank).left; };
  const bool confirmed = context.confirmed == context.issued || context.doom ||
                         context.stalled > kLingerSeconds ||
                         std::ranges::all_of(context.absent_from(context.issued - 1), left);
  if (!confirmed) return false;
  FaultPtr mismatch = context.audit();
  if (!mismatch && !context.doom) mismatch = Watch::compare_counts(context);
  if (mismatch) {
    revoke(context, mismatch);
  } else {
    watch_.sign_off(context);
    driver_.finish(*std::exchange(context.closing, nullptr));
    fail(context, make_fault({.cause = Cause::kClosed}));
  }
  return true;
}

void Engine::tick(double elapsed) {
  transport_->tick(elapsed);
  std::erase_if(active_, [](const std::shared_ptr<Context>& context) {
    context->active = context->running != nullptr || context->closing != nullptr;
    return !context->active;
  });
  // One that has been dropped must not drop others in turn.
  const bool fenced = transport_->fenced();
  if (fenced && !std::exchange(evicted_, true)) {
    newsdesk_.publish({.peer = config_.self, .presence = Presence::kFenced});
  }
  const std::vector<Peer> gone = fenced ? std::vector<Peer>{} : roster_.look(elapsed);
  for (int polls = 0; !gone.empty() && polls < kDrainPolls && transport_->poll(*this);) ++polls;
  for (const Peer peer : gone) {
    newsdesk_.publish(roster_.departure(peer));
    transport_->forget(peer);
  }

  for (auto entry = contexts_.begin(); entry != contexts_.end();) {
    const std::shared_ptr<Context> context = (entry++)->second;  // failing it erases the entry
    if (!gone.empty()) roster_.note_departures(*context);
    if (fenced) {
      fail(*context, make_fault({.cause = Cause::kEvicted}));
    } else if (const FaultPtr fault = watch_.examine(*context, elapsed)) {
      revoke(*context, fault);
    } else if (context->waiting_frames > 0 &&
               (context->running == nullptr || !context->running->moved)) {
      runner_.spill(*context);
    }
    if (context->running != nullptr) context->running->moved = false;
  }
}

// Endings

void Engine::fail(Context& context, const FaultPtr& fault) {
  if (context.fault) return;
  context.fault = fault;
  context.newest = nullptr;
  while (Collective* const collective = context.running) {
    context.running = collective->next;
    runner_.retire(*collective);
    driver_.finish(*collective, fault);
  }
  runner_.discard_frames(context);
  messages_.fail(context, fault);
  if (context.closing != nullptr) driver_.finish(*std::exchange(context.closing, nullptr), fault);
  recent_ = nullptr;
  contexts_.erase(context.id);
}

void Engine::revoke(Context& context, const FaultPtr& fault) {
  if (context.fault) return;
  const std::vector<std::byte> payload = fault->encode();
  for (int rank = 0; rank < context.size(); ++rank) {
    const Peer peer = context.member(rank).peer;
    if (rank == context.rank || !(context.is_beside(rank) || transport_->in_touch(peer))) continue;
    outbox_.send(peer, {.context = context.id, .type = FrameType::kRevoke}, payload);
  }
  fail(context, FaultPtr(fault));
}

void Engine::stop(Presence how, std::string_view last_words) {
  const std::lock_guard once(stopping_);
  if (!transport_) return;
  const Clock::time_point start = Clock::now();
  const auto drive_until = [&](const auto& finished) {
    for (;; std::this_thread::sleep_for(100us)) {
      const Driver::Visit visit(driver_);
      driver_.step();
      const bool late = how != Presence::kLeft && Clock::now() > start + kLastFrames;
      if (finished(late || transport_->fenced())) return;
    }
  };
  drive_until([&](bool late) {
    while (!contexts_.empty()) {
      const std::shared_ptr<Context> context = contexts_.begin()->second;
      fail(*context, make_fault({.cause = Cause::kClosed}));
    }
    if (!outbox_.empty() && !late) return false;
    outbox_.clear();
    transport_->flush();
    transport_->leave(how, last_words);
    newsdesk_.subscribe(-1);
    return stopped_ = roster_.leaving = true;
  });
  drive_until([&](bool late) { return late || !transport_->busy(); });
  driver_.stop();
  transport_.reset();
}

}  // namespace ringway
