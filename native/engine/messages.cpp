#include "engine/messages.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

namespace ringway {
namespace {

// About what an unreceived message takes beside its payload.
constexpr size_t kEnvelopeCost = 512;
// A message goes in a few chunks, so that copying out overlaps with copying in.
constexpr size_t kChunksPerMessage = 4;
constexpr size_t kSmallestChunk = size_t{8} << 10;
constexpr size_t kReadBytes = size_t{2} << 20;

Header envelope_for(const Send& send, FrameType type) {
  Header header{.context = send.context.id,
                .number = static_cast<uint32_t>(send.to.tag),
                .type = type,
                .lane = send.to.channel};
  header.dtype = send.datatype.dtype;
  header.envelope = {send.size, send.id};
  return header;
}

Header reply(FrameType type, Envelope envelope) {
  Header header{.type = type};
  header.envelope = envelope;
  return header;
}

FaultPtr gone(const Context& context, int rank) {
  std::vector<int32_t> ranks;
  for (int other = 0; other < context.size(); ++other) {
    if (rank == kAny ? other != context.rank : other == rank) ranks.push_back(other);
  }
  return make_fault({.cause = Cause::kLeft}, std::move(ranks));
}

bool has_left(Context& context, int rank) {
  if (context.leavers == 0) return false;
  return rank == kAny ? context.leavers == context.size() - 1 : context.member(rank).left;
}

}  // namespace

Messages::Messages(Transport& transport, Outbox& outbox, Driver& driver, const Config& config)
    : transport_(transport),
      outbox_(outbox),
      driver_(driver),
      config_(config),
      allowance_(config.share() / static_cast<size_t>(config.peers)),
      // Ids guard loans, so they should not look like whatever may replace them in memory.
      last_id_(uint64_t{std::random_device{}() | 1U} << 31) {}

Messages::Link& Messages::link(Peer peer) {
  const auto index = static_cast<size_t>(peer);
  if (index >= links_.size()) links_.resize(index + 1);
  if (!links_[index]) links_[index] = std::make_unique<Link>();
  return *links_[index];
}

// Sending

void Messages::start(Send& send) {
  Context& context = send.context;
  if (has_left(context, send.to.rank)) return driver_.finish(send, gone(context, send.to.rank));
  if (send.to.rank == context.rank) return send_to_self(send);
  const Peer peer = context.member(send.to.rank).peer;
  Link& to = link(peer);
  if (to.unannounced.empty() && announce(peer, to, send)) return;
  to.unannounced.push_back(&send);
  ++context.unannounced;
  list(peer);
}

void Messages::list(Peer peer) {
  if (!std::exchange(link(peer).listed, true)) sending_.push_back(peer);
}

bool Messages::announce(Peer peer, Link& to, Send& send) {
  if (send.datatype.dtype == kOpaque && !send_dtype_name(peer, send)) return false;
  const size_t cost = send.size + kEnvelopeCost;
  send.id = ++last_id_;
  if (send.size <= config_.eager_limit && to.spent + cost <= allowance_) {
    if (!send_chunk(peer, send, FrameType::kEager)) return false;
    to.spent += cost;
    // The background thread may wait a millisecond for the core that the caller goes back to.
    while (!send.blocking && send.sent < send.size && send_chunk(peer, send, FrameType::kChunk)) {
    }
    if (send.sent == send.size) {
      driver_.finish(send);
    } else {
      to.flowing.push_front(&send);  // ahead of bulk transfers, however long those are
      list(peer);
    }
    return true;
  }
  // A sender that waits copies in while the receiver copies out, which beats a single copy. One
  // that has gone back to its work, or has no core to wait on, is better left alone.
  const bool lends = config_.single_copy_limit > 0 && send.size >= config_.single_copy_limit &&
                     (config_.crowded || !send.blocking) && transport_.is_near(peer);
  const Loan loan = lend(send.data, send.id);
  if (!try_send(transport_, peer, envelope_for(send, FrameType::kOffer),
                std::as_bytes(std::span(&loan, lends ? 1 : 0)))) {
    return false;
  }
  offers_.emplace(send.id, &send);
  return true;
}

bool Messages::send_dtype_name(Peer peer, const Send& send) {
  std::string& last = send.context.member(send.to.rank).dtype_sent;
  if (last == send.datatype.name) return true;
  const Header header{.context = send.context.id, .type = FrameType::kDtype};
  if (!try_send(transport_, peer, header, std::as_bytes(std::span(send.datatype.name))))
    return false;
  last = send.datatype.name;
  return true;
}

bool Messages::send_chunk(Peer peer, Send& send, FrameType type) {
  const size_t even = (send.size / kChunksPerMessage + 63) & ~size_t{63};
  const bool near = transport_.is_near(peer);
  const size_t most =
      std::min(near ? std::max(even, kSmallestChunk) : SIZE_MAX, config_.frame_limit(near));
  const size_t length = std::min(most, send.size - send.sent);
  if (length > config_.inline_limit && transport_.congested(peer)) return false;
  if (!try_send(transport_, peer, envelope_for(send, type), {send.data + send.sent, length})) {
    return false;
  }
  send.sent += length;
  send.context.moved = true;
  return true;
}

bool Messages::push_sends() {
  bool moved = false;
  std::erase_if(sending_, [&](Peer peer) {
    Link& to = link(peer);
    while (!to.unannounced.empty()) {
      Context& context = to.unannounced.front()->context;
      if (!announce(peer, to, *to.unannounced.front())) break;
      to.unannounced.pop_front();
      --context.unannounced;
      moved = true;
    }
    if (!to.flowing.empty() && send_chunk(peer, *to.flowing.front(), FrameType::kChunk)) {
      moved = true;
      if (Send& send = *to.flowing.front(); send.sent == send.size) {
        to.flowing.pop_front();
        driver_.finish(send);
      }
    }
    to.listed = !to.unannounced.empty() || !to.flowing.empty();
    return !to.listed;
  });
  return moved;
}

// An offer to oneself, whose payload is fetched with memcpy.
void Messages::send_to_self(Send& send) {
  Context& context = send.context;
  send.id = ++last_id_;
  offers_.emplace(send.id, &send);
  const auto arrival =
      std::make_shared<Arrival>(Arrival{.context = &context,
                                        .from = send.to,
                                        .peer = config_.self,
                                        .envelope = {send.size, send.id},
                                        .dtype = send.datatype.dtype,
                                        .dtype_name = std::string(send.datatype.name),
                                        .offered = true,
                                        .loan = lend(send.data, send.id)});
  place(arrival, context.mailbox.match(send.to));
  Link& self = link(config_.self);
  const size_t cost = send.size + kEnvelopeCost;
  const bool small = send.size <= config_.eager_limit && self.spent + cost <= allowance_;
  // A blocking send must be buffered whatever its size, or it would wait for its own caller.
  if (arrival->offered && (send.blocking || small) && stash(*arrival)) {
    arrival->eager = true;
    self.spent += cost;
    fetch(arrival);
  }
}

Send* Messages::take_offer(uint64_t id) {
  const auto offer = offers_.extract(id);
  return offer ? offer.mapped() : nullptr;
}

bool Messages::withdraw(Send& send, const FaultPtr& why) {
  if (std::erase(link(send.context.member(send.to.rank).peer).unannounced, &send) == 0) {
    return false;
  }
  --send.context.unannounced;
  driver_.finish(send, why);
  return true;
}

// Receiving

void Messages::start(Receive& receive) {
  Context& context = receive.context;
  if (const ArrivalPtr arrival = context.mailbox.find(receive.wanted)) {
    if (accept(arrival, receive)) context.mailbox.remove(*arrival);
  } else if (has_left(context, receive.wanted.rank)) {
    driver_.finish(receive, gone(context, receive.wanted.rank));
  } else {
    context.mailbox.post(receive);
    if (config_.networked && receive.wanted.rank != kAny) {
      transport_.touch(context.member(receive.wanted.rank).peer);  // to notice if we cannot
    }
  }
}

bool Messages::withdraw(Receive& receive, const FaultPtr& why) {
  if (receive.matched) return false;
  receive.context.mailbox.withdraw(receive);
  driver_.finish(receive, why);
  return true;
}

void Messages::on_frame(Context* context, Peer peer, const Header& header, Payload payload) {
  const auto [size, id] = header.envelope;
  switch (header.type) {
    case FrameType::kEager:
    case FrameType::kOffer:
      if (context != nullptr && !context->closed) {
        on_envelope(*context, peer, header, payload);
      } else if (header.type == FrameType::kEager) {
        refund(peer, size);
      }
      break;
    case FrameType::kDtype:
      if (context != nullptr) {
        context->member(context->rank_of(peer))
            .dtype_received.assign(reinterpret_cast<const char*>(payload.data), payload.length);
      }
      break;
    case FrameType::kChunk:
      on_chunk(peer, id, payload);
      break;
    case FrameType::kGrant:
      if (Send* const send = take_offer(id)) {
        link(peer).flowing.push_back(send);
        list(peer);
      }
      break;
    case FrameType::kTaken:
      if (Send* const send = take_offer(id)) driver_.finish(*send);
      break;
    default:
      link(peer).spent -= size;
  }
  if (payload.lease != kNoLease) transport_.release(peer, payload.lease);
}

void Messages::on_envelope(Context& context, Peer peer, const Header& header, Payload payload) {
  const Address from{header.lane, static_cast<int32_t>(header.number), context.rank_of(peer)};
  const bool eager = header.type == FrameType::kEager;
  const size_t size = header.envelope.size;
  Datatype type{.dtype = header.dtype};
  if (type.dtype == kOpaque) type.name = context.member(from.rank).dtype_received;
  Receive* const receive = context.mailbox.match(from);
  if (receive != nullptr && eager && payload.length == size && !receive->allocates &&
      !receive->objection(size, type)) {
    copy_bytes(receive->data, payload.data, size);  // the usual case needs no bookkeeping
    receive->from = from;
    receive->size = size;
    refund(peer, size);
    return deliver(*receive);
  }

  const auto arrival = std::make_shared<Arrival>(Arrival{.context = &context,
                                                         .from = from,
                                                         .peer = peer,
                                                         .envelope = header.envelope,
                                                         .dtype = type.dtype,
                                                         .dtype_name = std::string(type.name),
                                                         .eager = eager,
                                                         .offered = !eager});
  if (!eager && payload.length == sizeof(Loan)) {
    std::memcpy(&arrival->loan, payload.data, sizeof(Loan));
  }
  place(arrival, receive);
  if (eager && (arrival->receive != nullptr || stash(*arrival))) {
    link(peer).filling.push_front(arrival);
    on_chunk(peer, arrival->envelope.id, payload);
  }
}

// Gives a new message to the first receive that it fits, or else files it.
void Messages::place(const ArrivalPtr& arrival, Receive* receive) {
  Mailbox& mailbox = arrival->context->mailbox;
  for (; receive != nullptr; receive = mailbox.match(arrival->from)) {
    if (accept(arrival, *receive)) return;
  }
  mailbox.add(arrival);
}

// False if the message does not suit. Then the receive fails, and the message stays for another.
bool Messages::accept(const ArrivalPtr& arrival, Receive& receive) {
  const size_t size = arrival->envelope.size;
  if (receive.allocates) {
    if (!stash(*arrival)) {
      driver_.finish(receive, receive.context.broken);
      return false;
    }
    receive.allocated = std::move(arrival->stash);
    receive.data = receive.allocated.get();
  } else if (const auto cause = receive.objection(size, {arrival->dtype, arrival->dtype_name})) {
    Facts facts{.cause = *cause,
                .number = static_cast<uint32_t>(arrival->from.tag),
                .sizes = {size, receive.capacity}};
    facts.calls[0].dtype = arrival->dtype;
    driver_.finish(receive, make_fault(facts, {arrival->from.rank}, arrival->dtype_name));
    // That other receive may never come, and the sender must not hang for our mistake.
    if (arrival->offered && stash(*arrival)) fetch(arrival);
    return false;
  } else {
    copy_bytes(receive.data, arrival->stash.get(), arrival->received);
    arrival->stash.reset();
  }
  receive.from = arrival->from;
  receive.size = size;
  receive.matched = true;
  ++receive.context.receiving;
  arrival->receive = &receive;
  if (arrival->offered) {
    fetch(arrival);
  } else if (arrival->received == size && std::ranges::count(reading_, arrival) == 0) {
    complete(*arrival);
  }
  return true;
}

bool Messages::stash(Arrival& arrival) {
  const size_t size = arrival.envelope.size;
  if (!arrival.stash) arrival.stash = allocate(size);
  if (arrival.stash) return true;
  Context& context = *arrival.context;
  context.broken = make_fault({.cause = Cause::kNoMemory, .sizes = {size}}, {context.rank});
  return false;
}

void Messages::fetch(const ArrivalPtr& arrival) {
  arrival->offered = false;
  if (arrival->loan.guard == 0) return grant(arrival);
  reading_.push_back(arrival);
}

void Messages::grant(const ArrivalPtr& arrival) {
  arrival->received = 0;
  link(arrival->peer).filling.push_back(arrival);
  outbox_.send(arrival->peer, reply(FrameType::kGrant, arrival->envelope));
}

void Messages::on_chunk(Peer peer, uint64_t id, Payload payload) {
  std::deque<ArrivalPtr>& filling = link(peer).filling;
  const auto found = std::ranges::find(filling, id, [](auto& one) { return one->envelope.id; });
  if (found == filling.end()) return;  // its group has gone
  Arrival& arrival = **found;
  const Kernels& kernels = best_kernels();
  const auto copy = arrival.envelope.size >= cache_limit() ? kernels.stream : kernels.copy;
  copy(arrival.destination(), payload.data, payload.length);
  arrival.add(payload.length);
  arrival.context->moved = true;
  if (arrival.received < arrival.envelope.size) return;
  if (arrival.receive != nullptr) complete(arrival);
  filling.erase(found);
}

bool Messages::push_reads() {
  // In turns, so that a long read does not hold up a short one.
  const ArrivalPtr arrival = std::move(reading_.front());
  reading_.pop_front();
  const bool own = arrival->peer == config_.self;
  const size_t length = std::min(kReadBytes, arrival->envelope.size - arrival->received);
  if (own) {
    const auto* const data = std::bit_cast<const std::byte*>(arrival->loan.address);
    copy_bytes(arrival->destination(), data + arrival->received, length);
  } else if (!transport_.read(arrival->peer, arrival->loan, arrival->received,
                              {arrival->destination(), length})) {
    grant(arrival);
    return true;
  }
  arrival->add(length);
  arrival->context->moved = true;
  if (arrival->received < arrival->envelope.size) {
    reading_.push_back(arrival);
    return true;
  }
  if (own) {
    driver_.finish(*take_offer(arrival->envelope.id));
  } else {
    outbox_.send(arrival->peer, reply(FrameType::kTaken, arrival->envelope));
  }
  if (arrival->receive != nullptr) complete(*arrival);
  return true;
}

void Messages::complete(Arrival& arrival) {
  if (std::exchange(arrival.eager, false)) refund(arrival.peer, arrival.envelope.size);
  --arrival.context->receiving;
  deliver(*arrival.receive);
}

void Messages::deliver(Receive& receive) {
  if (receive.unpacker != nullptr) receive.unpacker->copy_all_touched(receive.size);
  driver_.finish(receive);
}

void Messages::refund(Peer peer, size_t size) {
  Link& from = link(peer);
  if (peer == config_.self) {
    from.spent -= size + kEnvelopeCost;
    return;
  }
  from.owed += size + kEnvelopeCost;
  if (from.owed >= allowance_ / 4) {
    outbox_.send(peer, reply(FrameType::kRefund, {std::exchange(from.owed, 0), 0}));
  }
}

// Endings

bool Messages::awaits(Context& context, int rank) {
  const auto receives = [&](const Receive* receive) { return receive->wanted.rank == rank; };
  const auto sends = [&](const Send* send) {
    return &send->context == &context && send->to.rank == rank;
  };
  const Link& with = link(context.member(rank).peer);
  return std::ranges::any_of(context.mailbox.posted(), receives) ||
         std::ranges::any_of(with.flowing, sends) ||
         std::ranges::any_of(offers_, [&](auto& offer) { return sends(offer.second); }) ||
         std::ranges::any_of(with.filling, [&](auto& one) { return one->context == &context; });
}

void Messages::fail_sends(const std::function<bool(const Send&)>& chosen, const FaultPtr& why,
                          bool flowing_too) {
  const auto ends = [&](Send* send) {
    if (!chosen(*send)) return false;
    withdraw_loan(send->id);
    driver_.finish(*send, why);
    return true;
  };
  std::erase_if(offers_, [&](auto& offer) { return ends(offer.second); });
  for (const Peer peer : sending_) {
    Link& to = link(peer);
    std::erase_if(to.unannounced, [&](Send* send) {
      if (chosen(*send)) --send->context.unannounced;
      return ends(send);
    });
    if (flowing_too) std::erase_if(to.flowing, ends);
  }
}

void Messages::on_farewell(Context& context, int rank) {
  fail_sends([&](const Send& send) { return &send.context == &context && send.to.rank == rank; },
             gone(context, rank), false);
  for (Receive* const receive : std::deque(context.mailbox.posted())) {
    const int source = receive->wanted.rank;
    if (has_left(context, source)) withdraw(*receive, gone(context, source));
  }
}

void Messages::close(Context& context, const FaultPtr& why) {
  while (!context.mailbox.posted().empty()) withdraw(*context.mailbox.posted().front(), why);
  for (const ArrivalPtr& arrival : context.mailbox.take_all()) {
    if (std::exchange(arrival->eager, false)) refund(arrival->peer, arrival->envelope.size);
    if (arrival->offered && arrival->peer == config_.self) {
      if (Send* const send = take_offer(arrival->envelope.id)) driver_.finish(*send, why);
    }
  }
}

void Messages::fail(Context& context, const FaultPtr& why) {
  close(context, why);
  const auto ends = [&](const ArrivalPtr& arrival) {
    if (arrival->context != &context) return false;
    if (std::exchange(arrival->eager, false)) refund(arrival->peer, arrival->envelope.size);
    if (arrival->receive != nullptr) driver_.finish(*arrival->receive, why);
    return true;
  };
  std::erase_if(reading_, ends);
  for (const std::unique_ptr<Link>& from : links_) {
    if (from) std::erase_if(from->filling, ends);
  }
  context.receiving = 0;
  fail_sends([&](const Send& send) { return &send.context == &context; }, why, true);
}

}  // namespace ringway
