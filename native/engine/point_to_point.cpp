#include "engine/point_to_point.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

namespace ringway {
namespace {

// Roughly the memory that an unreceived message takes apart from its payload.
constexpr size_t kEnvelopeCost = 512;
// Each peer has an equal share of the pool, for which credit returns in this many batches.
constexpr size_t kBatchesPerShare = 4;
// A message goes in a few chunks, so that copying out overlaps with copying in. Each chunk costs
// the receiver a further cache miss, which outweighs that gain for smaller ones.
constexpr size_t kChunksPerMessage = 4;
constexpr size_t kSmallestChunk = size_t{16} << 10;
// A direct read goes in pieces. The first is short, since `irecv` itself may make it. A long one
// would delay the `isend` that usually follows, and the two ranks would then take turns to copy.
constexpr size_t kFirstReadBytes = size_t{32} << 10;
constexpr size_t kReadBytes = size_t{1} << 20;

Header envelope_for(const Send& send, FrameType type) {
  Header header{.context = send.context.id,
                .number = static_cast<uint32_t>(send.to.tag),
                .type = type,
                .lane = send.to.channel};
  header.dtype = send.datatype.dtype;
  header.envelope = {send.size, send.id};
  return header;
}

Address address_of(const Context& context, Peer peer, const Header& header) {
  return {header.lane, static_cast<int32_t>(header.number), context.rank_of(peer)};
}

Datatype datatype_of(Context& context, const Address& from, const Header& header) {
  if (header.dtype != kOpaque) return {.dtype = header.dtype};
  return {header.dtype, context.member(from.rank).dtype_received};
}

Peer peer_of(const Send& send) { return send.context.member(send.to.rank).peer; }

Header reply(FrameType type, Envelope envelope) {
  Header header{.type = type};
  header.envelope = envelope;
  return header;
}

[[gnu::noinline]] FaultPtr left_fault(const Context& context, int rank) {
  std::vector<int32_t> ranks;
  for (int other = 0; other < context.size(); ++other) {
    if (rank == kAny ? other != context.rank : other == rank) ranks.push_back(other);
  }
  return make_fault({.cause = Cause::kLeft}, std::move(ranks));
}

bool has_left(Context& context, int rank) {
  if (context.closed_members == 0) return false;
  return rank == kAny ? context.closed_members == context.size() - 1 : context.member(rank).left;
}

}  // namespace

PointToPoint::PointToPoint(Transport& transport, ControlQueue& control_queue, Progress& progress,
                           const Config& config)
    : transport_(transport),
      control_queue_(control_queue),
      progress_(progress),
      config_(config),
      credit_batch_(config.pool_size() / static_cast<size_t>(config.peers) / kBatchesPerShare),
      // The largest eager message must fit beside the credit that the receiver holds back.
      eager_budget_(std::max(kBatchesPerShare * credit_batch_,
                             config.eager_limit + kEnvelopeCost + credit_batch_)),
      traffic_(static_cast<size_t>(config.peers)),
      // Ids are also guard words, so they must not resemble data that may later replace them in
      // memory.
      last_id_(uint64_t{std::random_device{}() | 1U} << 31) {}

[[gnu::noinline]] PointToPoint::PeerTraffic& PointToPoint::add_traffic(Peer peer) {
  PeerTraffic& added = *(traffic_[static_cast<size_t>(peer)] = std::make_unique<PeerTraffic>());
  added.local = transport_.is_local(peer);
  added.frame_limit = config_.frame_limit(added.local);
  return added;
}

void PointToPoint::engage(Peer peer) {
  if (!std::exchange(traffic(peer).engaged, true)) engaged_.push_back(peer);
}

void PointToPoint::demand_progress() {
  std::erase_if(engaged_, [&](Peer peer) {
    PeerTraffic& with = traffic(peer);
    with.engaged = with.scheduled || with.pending_rts > 0 || !with.incomplete.empty();
    if (with.engaged && peer != config_.self) transport_.demand_progress(peer);
    return !with.engaged;
  });
}

// Sending

// This and `on_frame` are flattened, and what a small message does not need is kept out of line.
// The calls between their many small parts would otherwise add a fifth to the instructions.
[[gnu::flatten]] void PointToPoint::start(Send& send) {
  Context& context = send.context;
  if (has_left(context, send.to.rank))
    return progress_.finish(send, left_fault(context, send.to.rank));
  if (send.to.rank == context.rank) return send_to_self(send);
  const Peer peer = context.member(send.to.rank).peer;
  PeerTraffic& to = traffic(peer);
  if (!to.unsent.empty() || !send_envelope(peer, to, send)) queue_unsent(peer, send);
}

[[gnu::noinline]] void PointToPoint::queue_unsent(Peer peer, Send& send) {
  traffic(peer).unsent.push_back(&send);
  ++send.context.unsent;
  schedule(peer);
}

void PointToPoint::schedule(Peer peer) {
  if (!std::exchange(traffic(peer).scheduled, true)) sending_.push_back(peer);
  engage(peer);
}

bool PointToPoint::send_envelope(Peer peer, PeerTraffic& to, Send& send) {
  if (send.datatype.dtype == kOpaque && !send_dtype_name(peer, send)) return false;
  const size_t cost = send.size + kEnvelopeCost;
  send.id = ++last_id_;
  if (send.synchronous || send.size > config_.eager_limit) {
    return send_rts(peer, send, FrameType::kRts);
  }
  if (to.credit_used + cost > eager_budget_) return send_rts(peer, send, FrameType::kSmallRts);
  if (!send_chunk(peer, send, FrameType::kEager)) return false;
  to.credit_used += cost;
  if (send.sent == send.size) {
    progress_.finish(send);
  } else {
    send_other_chunks(peer, send);
  }
  return true;
}

// Sends all chunks of an eager message that have room now, so that the send usually needs no
// further progress. A receiver that spins copies each one out meanwhile.
[[gnu::noinline]] void PointToPoint::send_other_chunks(Peer peer, Send& send) {
  while (send_chunk(peer, send, FrameType::kChunk)) {
    if (send.sent == send.size) return progress_.finish(send);
  }
  traffic(peer).streaming.push_front(&send);  // eager messages go ahead of large transfers
  schedule(peer);
}

[[gnu::noinline]] bool PointToPoint::send_rts(Peer peer, Send& send, FrameType type) {
  PeerTraffic& to = traffic(peer);
  bool allows_read =
      config_.single_copy_limit > 0 && send.size >= config_.single_copy_limit && to.local;
  // A single copy is best if the sender has resumed its work or has no core to wait on. A sender
  // that waits can copy in while the receiver copies out, which is faster unless the message is
  // very large.
  if (allows_read && send.blocking && !config_.oversubscribed) {
    if (send.size >= TransferPolicy::kSmallest) send.timed_from = Clock::now();
    allows_read = send.timed_from && to.transfer_policy.choose_direct();
  }
  const RemoteBuffer remote_buffer = expose_buffer(send.data, send.id);
  if (!try_send(transport_, peer, envelope_for(send, type),
                std::as_bytes(std::span(&remote_buffer, allows_read ? 1 : 0)))) {
    return false;
  }
  add_pending_rts(peer, send);
  return true;
}

void PointToPoint::add_pending_rts(Peer peer, Send& send) {
  pending_rts_.emplace(send.id, &send);
  ++traffic(peer).pending_rts;
  engage(peer);
}

[[gnu::noinline]] bool PointToPoint::send_dtype_name(Peer peer, const Send& send) {
  std::string& last = send.context.member(send.to.rank).dtype_sent;
  if (last == send.datatype.name) return true;
  const Header header{.context = send.context.id, .type = FrameType::kDtype};
  if (!try_send(transport_, peer, header, std::as_bytes(std::span(send.datatype.name))))
    return false;
  last = send.datatype.name;
  return true;
}

bool PointToPoint::send_chunk(Peer peer, Send& send, FrameType type) {
  const PeerTraffic& to = traffic(peer);
  size_t length = std::min(send.size - send.sent, to.frame_limit);
  if (length > kSmallestChunk && to.local) {
    const size_t even = (send.size / kChunksPerMessage + 63) & ~size_t{63};
    length = std::min(length, std::max(even, kSmallestChunk));
  }
  if (length > config_.inline_limit && transport_.congested(peer)) return false;
  if (!try_send(transport_, peer, envelope_for(send, type), {send.data + send.sent, length})) {
    return false;
  }
  send.sent += length;
  send.context.moved = true;
  return true;
}

bool PointToPoint::push_sends() {
  bool moved = false;
  std::erase_if(sending_, [&](Peer peer) {
    PeerTraffic& to = traffic(peer);
    if (!to.unfetched.empty()) moved |= fetch_overflow(to);
    while (!to.unsent.empty()) {
      Context& context = to.unsent.front()->context;
      if (!send_envelope(peer, to, *to.unsent.front())) break;
      to.unsent.pop_front();
      --context.unsent;
      moved = true;
    }
    if (!to.streaming.empty() && send_chunk(peer, *to.streaming.front(), FrameType::kChunk)) {
      moved = true;
      if (Send& send = *to.streaming.front(); send.sent == send.size) {
        to.streaming.pop_front();
        finish_transfer(send, false);
      }
    }
    to.scheduled = !to.unsent.empty() || !to.streaming.empty();
    return !to.scheduled;
  });
  return moved;
}

void PointToPoint::finish_transfer(Send& send, bool direct) {
  if (send.timed_from) {
    const std::chrono::duration<double> took = Clock::now() - *send.timed_from;
    traffic(peer_of(send))
        .transfer_policy.record(direct, took.count() / static_cast<double>(send.size));
  }
  progress_.finish(send);
}

// A message to this rank itself is treated as a request to send, whose payload is read with memcpy.
[[gnu::noinline]] void PointToPoint::send_to_self(Send& send) {
  Context& context = send.context;
  send.id = ++last_id_;
  add_pending_rts(config_.self, send);
  const auto message = std::make_shared<IncomingMessage>(
      context, send.to, config_.self, Envelope{send.size, send.id}, send.datatype);
  message->awaits_cts = true;
  message->remote_buffer = expose_buffer(send.data, send.id);
  match_or_queue(message, context.match_queue.match(send.to));
  PeerTraffic& self = traffic(config_.self);
  const size_t cost = send.size + kEnvelopeCost;
  const bool small = send.size <= config_.eager_limit && self.credit_used + cost <= eager_budget_;
  // A blocking send must be buffered whatever its size, or it would wait for its own caller to
  // receive.
  if (message->awaits_cts && !send.synchronous && (send.blocking || small) &&
      allocate_temp(*message)) {
    message->eager = true;
    self.credit_used += cost;
    fetch(message);
  }
}

Send* PointToPoint::take_pending_rts(uint64_t id) {
  const auto entry = pending_rts_.extract(id);
  if (!entry) return nullptr;
  --traffic(peer_of(*entry.mapped())).pending_rts;
  return entry.mapped();
}

bool PointToPoint::withdraw(Send& send, const FaultPtr& why) {
  if (std::erase(traffic(peer_of(send)).unsent, &send) == 0) {
    return false;
  }
  --send.context.unsent;
  progress_.finish(send, why);
  return true;
}

// Receiving

void PointToPoint::start(Receive& receive) {
  Context& context = receive.context;
  if (receive.message) {
    if (!context.match_queue.taken.contains(receive.message)) {
      // Another receive has already got the message.
      progress_.finish(receive, make_fault({.cause = Cause::kCancelled}));
    } else if (accept(receive.message, receive)) {
      context.match_queue.taken.erase(receive.message);
    }
  } else if (IncomingMessage* const message = context.match_queue.find(receive.wanted)) {
    if (accept(message->queued, receive)) context.match_queue.remove(*message);
  } else if (has_left(context, receive.wanted.rank)) {
    progress_.finish(receive, left_fault(context, receive.wanted.rank));
  } else {
    context.match_queue.post(receive);
    connect_to_source(context, receive.wanted);
  }
}

// Connects now, to find out if the source is unreachable.
void PointToPoint::connect_to_source(Context& context, const Address& wanted) {
  if (config_.networked && wanted.rank != kAny)
    transport_.connect(context.member(wanted.rank).peer);
}

void PointToPoint::start(Probe& probe) {
  Context& context = probe.context;
  if (IncomingMessage* const message = context.match_queue.find(probe.wanted)) {
    answer(probe, *message);
  } else if (has_left(context, probe.wanted.rank)) {
    progress_.finish(probe, left_fault(context, probe.wanted.rank));
  } else {
    context.match_queue.probes.push_back(&probe);
    connect_to_source(context, probe.wanted);
  }
}

bool PointToPoint::is_ready(const Probe& probe) {
  Context& context = probe.context;
  if (context.match_queue.find(probe.wanted) != nullptr || has_left(context, probe.wanted.rank))
    return true;
  connect_to_source(context, probe.wanted);
  return false;
}

void PointToPoint::answer(Probe& probe, IncomingMessage& message) {
  probe.from = message.from;
  probe.size = message.envelope.size;
  probe.dtype = message.dtype;
  probe.dtype_name = message.dtype_name;
  if (probe.takes) {
    probe.message = probe.context.match_queue.remove(message);
    probe.context.match_queue.taken.insert(probe.message);
  }
  progress_.finish(probe);
}

bool PointToPoint::withdraw(Probe& probe, const FaultPtr& why) {
  std::erase(probe.context.match_queue.probes, &probe);
  progress_.finish(probe, why);
  return true;
}

bool PointToPoint::withdraw(Receive& receive, const FaultPtr& why) {
  if (receive.matched) return false;
  fail_posted(receive, why);
  return true;
}

void PointToPoint::fail_posted(Receive& receive, const FaultPtr& why) {
  receive.context.match_queue.withdraw(receive);
  progress_.finish(receive, why);
}

[[gnu::flatten]] void PointToPoint::on_frame(Context* context, Peer peer, const Header& header,
                                             Payload payload) {
  const bool is_envelope = header.type >= FrameType::kEager && header.type <= FrameType::kSmallRts;
  if (is_envelope && context != nullptr && !context->closed) {
    on_envelope(*context, peer, header, payload);
  } else {
    on_other_frame(context, peer, header, payload);
  }
  if (payload.lease != kNoLease) transport_.release(peer, payload.lease);
}

[[gnu::noinline]] void PointToPoint::on_other_frame(Context* context, Peer peer,
                                                    const Header& header, Payload payload) {
  const auto [size, id] = header.envelope;
  switch (header.type) {
    case FrameType::kEager:  // its group is closed or revoked
      return_credit(peer, size);
      break;
    case FrameType::kRts:
    case FrameType::kSmallRts:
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
    case FrameType::kCts:
      if (Send* const send = take_pending_rts(id)) {
        traffic(peer).streaming.push_back(send);
        schedule(peer);
      }
      break;
    case FrameType::kFin:
      if (Send* const send = take_pending_rts(id)) finish_transfer(*send, true);
      break;
    default:
      traffic(peer).credit_used -= size;
  }
}

void PointToPoint::on_envelope(Context& context, Peer peer, const Header& header, Payload payload) {
  const Address from = address_of(context, peer, header);
  Receive* const receive = context.match_queue.match(from);
  const bool whole = header.type == FrameType::kEager && payload.length == header.envelope.size;
  if (receive != nullptr && whole &&
      deliver_whole(*receive, from, datatype_of(context, from, header), payload)) {
    return return_credit(peer, payload.length);
  }
  add_message(context, peer, header, payload, receive);
}

// Starts to keep track of a message. `receive` is the posted receive that matches it, or null.
[[gnu::noinline]] void PointToPoint::add_message(Context& context, Peer peer, const Header& header,
                                                 Payload payload, Receive* receive) {
  const Address from = address_of(context, peer, header);
  const bool eager = header.type == FrameType::kEager;
  const auto message = std::make_shared<IncomingMessage>(context, from, peer, header.envelope,
                                                         datatype_of(context, from, header));
  message->eager = eager;
  message->awaits_cts = !eager;
  if (!eager && payload.length == sizeof(RemoteBuffer)) {
    std::memcpy(&message->remote_buffer, payload.data, sizeof(RemoteBuffer));
  }
  match_or_queue(message, receive);
  if (header.type == FrameType::kSmallRts && message->awaits_cts) {
    traffic(peer).unfetched.emplace(header.envelope.id, message);
    schedule(peer);
  }
  if (eager && (message->receive != nullptr || allocate_temp(*message)) &&
      !store_chunk(*message, payload)) {
    traffic(peer).incomplete.push_front(message);
    engage(peer);
  }
}

// Finishes a receive with a message that came in one frame, which needs no IncomingMessage. Returns
// false, and does nothing, if the receive cannot take the message.
bool PointToPoint::deliver_whole(Receive& receive, const Address& from, const Datatype& type,
                                 Payload payload) {
  if (receive.allocates) {
    receive.allocated = allocate(payload.length);
    if (!receive.allocated) return false;
    receive.data = receive.allocated.get();
  } else if (receive.rejection(payload.length, type)) {
    return false;
  }
  copy_bytes(receive.data, payload.data, payload.length);
  receive.from = from;
  receive.size = payload.length;
  deliver(receive);
  return true;
}

// Gives a new message to the first matching receive that it fits, or else queues it as unexpected.
void PointToPoint::match_or_queue(const IncomingPtr& message, Receive* receive) {
  MatchQueue& match_queue = message->context->match_queue;
  for (; receive != nullptr; receive = match_queue.match(message->from)) {
    if (accept(message, *receive)) return;
  }
  match_queue.add(message);
  bool taken = false;
  std::erase_if(match_queue.probes, [&](Probe* probe) {
    if (taken || !probe->wanted.matches(message->from)) return false;
    taken = probe->takes;
    answer(*probe, *message);
    return true;
  });
}

// Binds a message to a receive. If it does not fit, the receive fails, the message stays for
// another receive, and this returns false.
bool PointToPoint::accept(const IncomingPtr& message, Receive& receive) {
  const size_t size = message->envelope.size;
  if (receive.allocates) {
    if (!allocate_temp(*message, true)) {
      progress_.finish(receive, receive.context.deferred_fault);
      return false;
    }
    receive.allocated = std::move(message->temp_buffer);
    receive.data = receive.allocated.get();
  } else if (const auto cause = receive.rejection(size, {message->dtype, message->dtype_name})) {
    FaultInfo info{.cause = *cause,
                   .number = static_cast<uint32_t>(message->from.tag),
                   .sizes = {size, receive.capacity}};
    info.calls[0].dtype = message->dtype;
    progress_.finish(receive, make_fault(info, {message->from.rank}, message->dtype_name));
    // Fetch the payload anyway. Another receive may never come, and the sender must not hang
    // because of this rank's error.
    if (message->awaits_cts && allocate_temp(*message)) fetch(message);
    return false;
  } else {
    copy_bytes(receive.data, message->temp, message->received);
    message->temp_buffer.reset();
  }
  receive.from = message->from;
  receive.size = size;
  receive.matched = true;
  ++receive.context.receiving;
  message->receive = &receive;
  if (message->awaits_cts) {
    fetch(message);
  } else if (message->arrived) {
    complete(*message);
  }
  return true;
}

// Gives the message a temporary buffer, which with `on_heap` a receive can take over. If there is
// no memory, returns false and has the group revoked.
bool PointToPoint::allocate_temp(IncomingMessage& message, bool on_heap) {
  const size_t size = message.envelope.size;
  if (message.temp_buffer) return true;
  if (!on_heap && size <= message.small_buffer.size()) {
    message.temp = message.small_buffer.data();
    return true;
  }
  message.temp_buffer = allocate(size);
  if (message.temp_buffer) {
    copy_bytes(message.temp_buffer.get(), message.temp, message.received);
    message.temp = message.temp_buffer.get();
    return true;
  }
  Context& context = *message.context;
  context.deferred_fault = make_fault({.cause = Cause::kNoMemory, .sizes = {size}}, {context.rank});
  return false;
}

// Starts to get the payload: by a direct read if the sender allows that, or else in chunks.
void PointToPoint::fetch(const IncomingPtr& message) {
  message->awaits_cts = false;
  traffic(message->peer).unfetched.erase(message->envelope.id);
  if (message->remote_buffer.guard == 0) return send_cts(message);
  reading_.push_back(message);
}

// Fetches the peer's oldest small message, if no other is held as overflow. Returns whether it did.
[[gnu::noinline]] bool PointToPoint::fetch_overflow(PeerTraffic& from) {
  const IncomingPtr oldest = from.unfetched.begin()->second;
  if (from.overflow || !allocate_temp(*oldest)) return false;
  from.overflow = oldest;
  fetch(oldest);
  return true;
}

// Lets the sender use the room of a message that has been received or dropped.
void PointToPoint::release_budget(IncomingMessage& message) {
  if (std::exchange(message.eager, false))
    return return_credit(message.peer, message.envelope.size);
  PeerTraffic& from = traffic(message.peer);
  if (message.awaits_cts) from.unfetched.erase(message.envelope.id);
  if (from.overflow.get() != &message) return;
  from.overflow.reset();
  if (!from.unfetched.empty()) schedule(message.peer);
}

void PointToPoint::send_cts(const IncomingPtr& message) {
  message->received = 0;
  traffic(message->peer).incomplete.push_back(message);
  engage(message->peer);
  control_queue_.send(message->peer, reply(FrameType::kCts, message->envelope));
}

void PointToPoint::on_chunk(Peer peer, uint64_t id, Payload payload) {
  std::deque<IncomingPtr>& incomplete = traffic(peer).incomplete;
  const auto found = std::ranges::find(incomplete, id, [](auto& one) { return one->envelope.id; });
  if (found == incomplete.end()) return;  // its group has been closed or revoked
  if (store_chunk(**found, payload)) incomplete.erase(found);
}

// Returns whether that was the last chunk.
bool PointToPoint::store_chunk(IncomingMessage& message, Payload payload) {
  const Kernels& kernels = best_kernels();
  const auto copy = message.envelope.size >= cache_limit() ? kernels.stream : kernels.copy;
  copy(message.destination(), payload.data, payload.length);
  message.add(payload.length);
  message.context->moved = true;
  if (message.received < message.envelope.size) return false;
  message.arrived = true;
  if (message.receive != nullptr) complete(message);
  return true;
}

bool PointToPoint::push_reads() {
  // Messages take turns, so that a long read does not block a short one.
  const IncomingPtr message = std::move(reading_.front());
  reading_.pop_front();
  const bool own = message->peer == config_.self;
  const size_t length = std::min(message->received == 0 ? kFirstReadBytes : kReadBytes,
                                 message->envelope.size - message->received);
  if (own) {
    const auto* const data = std::bit_cast<const std::byte*>(message->remote_buffer.address);
    copy_bytes(message->destination(), data + message->received, length);
  } else if (!transport_.read(message->peer, message->remote_buffer, message->received,
                              {message->destination(), length})) {
    send_cts(message);
    return true;
  }
  message->add(length);
  message->context->moved = true;
  if (message->received < message->envelope.size) {
    reading_.push_back(message);
    return true;
  }
  message->arrived = true;
  if (own) {
    progress_.finish(*take_pending_rts(message->envelope.id));
  } else {
    control_queue_.send(message->peer, reply(FrameType::kFin, message->envelope));
  }
  if (message->receive != nullptr) complete(*message);
  return true;
}

void PointToPoint::complete(IncomingMessage& message) {
  release_budget(message);
  --message.context->receiving;
  deliver(*message.receive);
}

void PointToPoint::deliver(Receive& receive) {
  if (receive.unpacker != nullptr) receive.unpacker->copy_all_touched(receive.size);
  if (receive.next_message == nullptr || !expect_next_message(receive)) progress_.finish(receive);
}

// Returns whether the receive needs another message. It is started again only later, because the
// callers of this function are in the middle of changing the queues.
[[gnu::noinline]] bool PointToPoint::expect_next_message(Receive& receive) {
  const std::optional<Address> next = receive.next_message(receive);
  if (!next) return false;
  receive.earlier.push_back({receive.from, std::move(receive.allocated), receive.size});
  receive.wanted = *next;
  receive.message.reset();
  receive.matched = true;
  continuing_.push_back(&receive);
  return true;
}

bool PointToPoint::continue_receives() {
  while (!continuing_.empty()) {
    Receive& receive = *continuing_.back();
    continuing_.pop_back();
    if (receive.context.closed && receive.context.match_queue.find(receive.wanted) == nullptr) {
      progress_.finish(receive, make_fault({.cause = Cause::kClosed}));
    } else {
      start(receive);
    }
  }
  return true;
}

// Returns eager credit for a received message, in batches.
void PointToPoint::return_credit(Peer peer, size_t size) {
  PeerTraffic& from = traffic(peer);
  if (peer == config_.self) {
    from.credit_used -= size + kEnvelopeCost;
    return;
  }
  from.credit_owed += size + kEnvelopeCost;
  if (from.credit_owed >= credit_batch_) send_credit(peer);
}

[[gnu::noinline]] void PointToPoint::send_credit(Peer peer) {
  const size_t credit = std::exchange(traffic(peer).credit_owed, 0);
  control_queue_.send(peer, reply(FrameType::kEagerCredit, {credit, 0}));
}

// Closing and failure

bool PointToPoint::awaits(Context& context, int rank) {
  const auto receives = [&](const auto* request) { return request->wanted.rank == rank; };
  const auto sends = [&](const Send* send) {
    return &send->context == &context && send->to.rank == rank;
  };
  const PeerTraffic& with = traffic(context.member(rank).peer);
  return std::ranges::any_of(context.match_queue.posted(), receives) ||
         std::ranges::any_of(context.match_queue.probes, receives) ||
         std::ranges::any_of(with.streaming, sends) ||
         std::ranges::any_of(pending_rts_, [&](auto& entry) { return sends(entry.second); }) ||
         std::ranges::any_of(with.incomplete, [&](auto& one) { return one->context == &context; });
}

void PointToPoint::fail_sends(const std::function<bool(const Send&)>& chosen, const FaultPtr& why,
                              bool streaming_too) {
  const auto ends = [&](Send* send) {
    if (!chosen(*send)) return false;
    invalidate_guard(send->id);
    progress_.finish(*send, why);
    return true;
  };
  std::erase_if(pending_rts_, [&](auto& entry) {
    if (chosen(*entry.second)) --traffic(peer_of(*entry.second)).pending_rts;
    return ends(entry.second);
  });
  for (const Peer peer : sending_) {
    PeerTraffic& to = traffic(peer);
    std::erase_if(to.unsent, [&](Send* send) {
      if (chosen(*send)) --send->context.unsent;
      return ends(send);
    });
    if (streaming_too) std::erase_if(to.streaming, ends);
  }
}

void PointToPoint::on_close(Context& context, int rank) {
  fail_sends([&](const Send& send) { return &send.context == &context && send.to.rank == rank; },
             left_fault(context, rank), false);
  for (Receive* const receive : context.match_queue.posted()) {
    const int source = receive->wanted.rank;
    if (has_left(context, source)) fail_posted(*receive, left_fault(context, source));
  }
  for (Probe* const probe : std::vector(context.match_queue.probes)) {
    const int source = probe->wanted.rank;
    if (has_left(context, source)) withdraw(*probe, left_fault(context, source));
  }
}

void PointToPoint::close(Context& context, const FaultPtr& why) {
  continue_receives();
  for (Receive* const receive : context.match_queue.posted()) fail_posted(*receive, why);
  while (!context.match_queue.probes.empty()) withdraw(*context.match_queue.probes.back(), why);
  for (const IncomingPtr& message : context.match_queue.take_all()) {
    release_budget(*message);
    if (message->awaits_cts && message->peer == config_.self) {
      if (Send* const send = take_pending_rts(message->envelope.id)) progress_.finish(*send, why);
    }
  }
}

void PointToPoint::fail(Context& context, const FaultPtr& why) {
  close(context, why);
  const auto ends = [&](const IncomingPtr& message) {
    if (message->context != &context) return false;
    release_budget(*message);
    if (message->receive != nullptr) progress_.finish(*message->receive, why);
    return true;
  };
  std::erase_if(reading_, ends);
  for (const std::unique_ptr<PeerTraffic>& from : traffic_) {
    if (from) std::erase_if(from->incomplete, ends);
  }
  context.receiving = 0;
  fail_sends([&](const Send& send) { return &send.context == &context; }, why, true);
}

}  // namespace ringway
