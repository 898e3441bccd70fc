#include "transport/shm/shm_transport.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace ringway::shm {
namespace {

// A lease holds an offset in cache lines. Its two low bits say whose segment the offset refers to.
enum BufferKind : uint8_t { kStagingOfSender = 1, kSlotOfLowerPeer = 2, kSlotOfHigherPeer = 3 };

constexpr Lease make_lease(BufferKind kind, size_t offset) {
  return static_cast<Lease>(offset / kLine) << 2 | kind;
}
constexpr BufferKind kind_of(Lease lease) { return static_cast<BufferKind>(lease & 3); }
constexpr size_t offset_of(Lease lease) { return size_t{lease >> 2} * kLine; }

// When there are fewer fast boxes than peers, the boxes go to the first peers that send this many
// records.
constexpr uint32_t kRecordsBeforeBox = 16;
// A rank returns the slots that it holds beyond this number, so that one-way traffic can continue.
constexpr size_t kSlotsKept = kSlotsPerBox + kSlotsPerBox / 2;
// A peer counts as congested when this many staged payloads are in flight to it.
constexpr size_t kCongestedAt = 8;
constexpr int kRecordsPerPoll = 32;
// The parts of SegmentHeader::demands.
constexpr uint32_t kDeferring = 1;
constexpr uint32_t kOneDemand = 2;

constexpr size_t doorbell_index(Waiter who) { return who == Waiter::kCaller ? 0 : 1; }

std::span<const std::byte> payload_after(const Record& record) {
  const bool follows = record.type == RecordHeader::Type::kFrame && record.location == kNoLease;
  return {reinterpret_cast<const std::byte*>(&record + 1), follows ? record.length : size_t{0}};
}

RecordHeader control_record(RecordHeader::Type type, uint32_t location) {
  RecordHeader record_header{};
  record_header.type = type;
  record_header.location = location;
  return record_header;
}

// Reads a peer's memory and then its guard word, in one system call.
bool read_guarded(int pid, const RemoteBuffer& remote_buffer, size_t offset,
                  std::span<std::byte> into) {
  uint64_t guard = 0;
  const iovec local[] = {{into.data(), into.size()}, {&guard, sizeof guard}};
  const iovec remote[] = {{std::bit_cast<void*>(remote_buffer.address + offset), into.size()},
                          {std::bit_cast<void*>(remote_buffer.guard_address), sizeof guard}};
  const ssize_t done = process_vm_readv(pid, local, 2, remote, 2, 0);
  return std::cmp_equal(done, into.size() + sizeof guard) && guard == remote_buffer.guard;
}

// TSan does not support fences. It can do without this one, which orders no data, only a wake-up.
void full_fence() {
#if !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace

bool can_read(int pid, uint64_t address, uint64_t value) {
  return read_guarded(pid, {address, address, value}, 0, {});
}

ShmTransport::ShmTransport(int descriptor, const Config& config)
    : self_(config.self),
      inline_limit_(std::min(config.inline_limit, kMaxInline)),
      region_(descriptor, config),
      own_header_(region_.segment_header(self_)),
      doorbells_{Doorbell(own_header_.doorbells[0]), Doorbell(own_header_.doorbells[1])},
      queue_(region_, config),
      staging_(region_.layout.staging_size),
      pairs_(static_cast<size_t>(config.peers)) {
  own_header_.pid = getpid();
  inboxes_.reserve(region_.layout.boxes);
  if (pairs_.size() - 1 > region_.layout.boxes) {
    for (Pair& to : pairs_) to.records_until_box = kRecordsBeforeBox;
  }
}

std::byte* ShmTransport::address(Lease location, Peer sender, Peer receiver) const {
  const BufferKind kind = kind_of(location);
  const Peer slots =
      kind == kSlotOfLowerPeer ? std::min(sender, receiver) : std::max(sender, receiver);
  return region_.at(kind == kStagingOfSender ? sender : slots, offset_of(location));
}

// Sending

bool ShmTransport::has_room(Peer to, size_t payload, size_t cells) {
  Pair& pair = pair_with(to);
  if (pair.forgotten) return true;
  if (!pair.box && !pair.no_box_left && pair.records_until_box == 0 && queue_.has_room(to, cells)) {
    acquire_box(to);
  }
  if (pair.box ? pair.box->has_room(payload) : queue_.has_room(to, cells)) return true;
  blocked_on_ = to;
  return false;
}

// Acquires a fast box in the peer's segment, if one is left. The switch is announced through the
// shared queue, so that the peer reads all earlier frames first.
void ShmTransport::acquire_box(Peer to) {
  const SegmentLayout& layout = region_.layout;
  Pair& pair = pair_with(to);
  const uint32_t index =
      region_.segment_header(to).boxes_acquired.fetch_add(1, std::memory_order_relaxed);
  pair.no_box_left = index >= layout.boxes;
  if (pair.no_box_left) return;
  write(to, control_record(RecordHeader::Type::kBoxSwitch, index));
  const size_t start = layout.boxes_at + index * layout.box_size;
  pair.box = std::make_unique<FastBoxWriter>(region_.get<FastBox>(to, start));
  for (size_t slot = 1; slot <= kSlotsPerBox; ++slot) {
    ++pair.warm;  // no peer has the slot in its cache
    pair.slots.push_back(make_lease(to < self_ ? kSlotOfLowerPeer : kSlotOfHigherPeer,
                                    start + layout.box_size - slot * layout.slot_size));
  }
}

std::byte* ShmTransport::reserve(std::span<const Peer> to, size_t length) {
  // A payload that fits in the record's own cache line is always sent inline. For a larger one, a
  // warm slot is fastest.
  Pair& first = pair_with(to[0]);
  const bool warm = to.size() == 1 && first.warm > 0;
  bool small = length <= kLine - sizeof(Record) || (length * to.size() <= inline_limit_ && !warm) ||
               (to.size() > 1 && length <= std::min(inline_limit_, Cell::kPayload));
  if (small && length > Cell::kPayload) {
    small = std::ranges::all_of(to, [&](Peer peer) { return pair_with(peer).box != nullptr; });
  }
  for (const Peer peer : to) {
    if (!has_room(peer, small ? length : 0, to.size())) return nullptr;
  }
  length_ = static_cast<uint32_t>(length);
  if (small) {
    location_ = kNoLease;
    return small_.data();
  }

  const SegmentLayout& layout = region_.layout;
  copy_policy_ = &first.copy_policy;
  if (to.size() == 1 && !first.slots.empty() && length <= layout.slot_size) {
    location_ = first.slots.back();
    first.slots.pop_back();
    if (first.warm > 0) {
      --first.warm;
      copy_policy_ = nullptr;
    }
  } else if (const std::optional<size_t> start = staging_.allocate(length, to.size())) {
    location_ = make_lease(kStagingOfSender, layout.staging_at + *start);
  } else {
    blocked_on_ = to[0];
    return nullptr;
  }
  return address(location_, self_, to[0]);
}

std::byte* ShmTransport::reserve_in_place(Peer to, const Payload& payload) {
  if (kind_of(payload.lease) < kSlotOfLowerPeer || !has_room(to, 0, 1)) return nullptr;
  location_ = payload.lease;
  length_ = payload.length;
  copy_policy_ = nullptr;
  return address(location_, self_, to);
}

void ShmTransport::fill(std::byte* room, const std::byte* data, size_t length) {
  if (length > CopyPolicy::kSmallest && copy_policy_ != nullptr) {
    copy_policy_->fill(kernels_, room, data, length);
  } else {
    kernels_.copy(room, data, length);
  }
}

[[gnu::flatten]] void ShmTransport::post(Peer to, const Header& header) {
  Pair& pair = pair_with(to);
  if (kind_of(location_) == kStagingOfSender) pair.staged.push_back(location_);
  if (pair.forgotten) [[unlikely]] {
    return forget(to);
  }
  const RecordHeader record_header{.length = length_ & 0xffffffU,
                                   .type = RecordHeader::Type::kFrame,
                                   .lap = 0,
                                   .location = location_};
  write(to, record_header, header, {small_.data(), location_ == kNoLease ? length_ : 0});
}

void ShmTransport::write(Peer to, RecordHeader record_header, const Header& header,
                         std::span<const std::byte> payload) {
  Pair& pair = pair_with(to);
  if (pair.box) {
    pair.box->write(record_header, header, payload);
  } else {
    queue_.write(to, {record_header, header}, payload);
    if (pair.records_until_box > 0) --pair.records_until_box;
  }
  mark_for_wakeup(to);
}

bool ShmTransport::congested(Peer to) {
  const Pair& pair = pair_with(to);
  if (pair.staged.size() < kCongestedAt) return false;
  blocked_on_ = to;
  return true;
}

// Receiving

bool ShmTransport::poll(FrameHandler& handler) {
  if (left_) return false;  // peers are reusing what they sent us
  bool moved = queue_.read([&](Peer from, const Record& record) {
    deliver(handler, from, record);
    mark_for_wakeup(from);  // the sender may be waiting for the cell
  });
  for (auto& [from, reader] : inboxes_) {
    for (int count = 0; count < kRecordsPerPoll; ++count) {
      const Record* const record = reader.peek();
      if (record == nullptr) break;
      deliver(handler, from, *record);
      const bool was_frame = record->type == RecordHeader::Type::kFrame;
      if (reader.pop(payload_after(*record).size())) mark_for_wakeup(from);
      moved = true;
      if (was_frame) break;  // reading the next line would take it from the writer's cache
    }
  }
  if (!pending_returns_.empty())
    std::erase_if(pending_returns_, [&](Peer peer) { return return_buffers(peer); });
  return moved;
}

FrameView ShmTransport::peek(Peer from) {
  Pair& pair = pair_with(from);
  if (pair.inbox == nullptr || pair.forgotten || left_) return {&FrameView::kUnknown};
  while (const Record* const record = pair.inbox->peek()) {
    if (record->type == RecordHeader::Type::kFrame)
      return {&record->header, payload_of(*record, from)};
    reclaim_buffer(from, record->location);  // a fast box carries no other control record
    if (pair.inbox->pop(0)) mark_for_wakeup(from);
  }
  return {};
}

uint16_t ShmTransport::take(Peer from) {
  FastBoxReader& inbox = *pair_with(from).inbox;
  const Record& record = *inbox.peek();
  const uint16_t credit = record.header.credit;
  if (record.location != kNoLease) release(from, record.location);
  if (inbox.pop(payload_after(record).size())) mark_for_wakeup(from);
  return credit;
}

const std::byte* ShmTransport::payload_of(const Record& record, Peer from) const {
  if (record.location == kNoLease) return payload_after(record).data();
  return address(record.location, from, self_);
}

void ShmTransport::deliver(FrameHandler& handler, Peer from, const Record& record) {
  if (pair_with(from).forgotten) return;
  const SegmentLayout& layout = region_.layout;
  switch (RecordHeader::Type{record.type}) {
    case RecordHeader::Type::kFrame:
      return handler.on_frame(from, record.header,
                              {payload_of(record, from), record.length, record.location});
    case RecordHeader::Type::kReturn:
      return reclaim_buffer(from, record.location);
    case RecordHeader::Type::kBoxSwitch: {
      const size_t start = layout.boxes_at + record.location * layout.box_size;
      inboxes_.push_back({from, FastBoxReader(region_.get<FastBox>(self_, start))});
      pair_with(from).inbox = &inboxes_.back().reader;
    }
  }
}

void ShmTransport::reclaim_buffer(Peer from, Lease location) {
  Pair& pair = pair_with(from);
  if (kind_of(location) == kStagingOfSender) {
    pair.staged.erase(std::ranges::find(pair.staged, location));
    staging_.release(offset_of(location) - region_.layout.staging_at);
  } else {
    pair.slots.insert(pair.slots.begin(), location);  // the peer read it last, so the slot is cold
  }
}

void ShmTransport::release(Peer from, Lease lease) {
  Pair& pair = pair_with(from);
  if (kind_of(lease) != kStagingOfSender) {
    pair.slots.push_back(lease);
    ++pair.warm;
    if (pair.slots.size() <= (pair.box ? kSlotsKept : kSlotsKept - kSlotsPerBox)) return;
    lease = pair.slots.front();
    pair.slots.erase(pair.slots.begin());
    pair.warm = std::min(pair.warm, pair.slots.size());
  }
  pair.to_return.push_back(lease);
  if (pair.to_return.size() == 1 && !return_buffers(from)) pending_returns_.push_back(from);
}

// Sends the peer's buffers back to it. Returns false if some had to wait for room.
bool ShmTransport::return_buffers(Peer to) {
  Pair& pair = pair_with(to);
  for (; !pair.to_return.empty(); pair.to_return.pop_back()) {
    if (!has_room(to, 0, 1)) return false;
    if (!pair.forgotten)
      write(to, control_record(RecordHeader::Type::kReturn, pair.to_return.back()));
  }
  return true;
}

bool ShmTransport::read(Peer from, const RemoteBuffer& remote_buffer, size_t offset,
                        std::span<std::byte> into) {
  return read_guarded(region_.segment_header(from).pid, remote_buffer, offset, into);
}

// Sleeping
//
// A waiter arms its wake-up and then polls. A writer writes and then checks for a waiter. With a
// memory fence between the two steps on each side, at least one side sees the other.

void ShmTransport::mark_for_wakeup(Peer peer) {
  if (!std::exchange(pair_with(peer).needs_wakeup, true)) to_ring_.push_back(peer);
}

void ShmTransport::flush() {
  if (to_ring_.empty()) return;
  full_fence();
  for (const Peer peer : to_ring_) {
    pair_with(peer).needs_wakeup = false;
    std::atomic<Waiter>& waiter = region_.segment_header(peer).waiter;
    if (waiter.load(std::memory_order_relaxed) != Waiter::kNobody) {
      ring(peer, waiter.exchange(Waiter::kNobody));
    }
  }
  to_ring_.clear();
}

void ShmTransport::ring(Peer peer, Waiter who) {
  if (who != Waiter::kNobody)
    doorbells_[0].ring(region_.segment_header(peer).doorbells[doorbell_index(who)]);
}

void ShmTransport::arm_wakeup(Waiter who) {
  own_header_.waiter.store(who, std::memory_order_release);
  if (who == Waiter::kNobody) return;
  full_fence();
  // Wake the peer that has no room for us. If it is computing, it would otherwise make room only at
  // its next tick.
  if (blocked_on_ >= 0) ring(std::exchange(blocked_on_, -1), Waiter::kBackground);
}

void ShmTransport::sleep(Waiter who, std::chrono::nanoseconds limit, int also) {
  doorbells_[doorbell_index(who)].sleep(limit, also);
}

bool ShmTransport::defer_progress() {
  uint32_t none = 0;
  return own_header_.demands.compare_exchange_strong(none, kDeferring);
}

void ShmTransport::resume_progress() { own_header_.demands.fetch_sub(kDeferring); }

void ShmTransport::demand_progress(Peer from) {
  if (std::exchange(pair_with(from).demanded, true)) return;
  demanded_.push_back(from);
  const uint32_t before = region_.segment_header(from).demands.fetch_add(kOneDemand);
  if (before == kDeferring) ring(from, Waiter::kBackground);
}

void ShmTransport::end_demands() {
  for (const Peer peer : demanded_) {
    pair_with(peer).demanded = false;
    region_.segment_header(peer).demands.fetch_sub(kOneDemand);
  }
  demanded_.clear();
}

// Liveness

void ShmTransport::attach() {
  liveness_.hold(own_header_.liveness);
  heartbeat();
}

void ShmTransport::leave(PeerState how, std::string_view exit_reason) {
  left_ = true;
  end_demands();
  pending_returns_.clear();
  exit_reason.copy(own_header_.exit_reason, sizeof own_header_.exit_reason - 1);
  PeerState alive = PeerState::kAlive;
  own_header_.state.compare_exchange_strong(alive, how);
}

PeerState ShmTransport::state(Peer peer) {
  const SegmentHeader& segment_header = region_.segment_header(peer);
  // Read the futex before the state, because a normal exit marks the futex too.
  const bool died = LivenessFutex::owner_died(segment_header.liveness);
  const PeerState state = segment_header.state.load();
  return died && state == PeerState::kAlive ? PeerState::kCrashed : state;
}

uint64_t ShmTransport::heartbeat_count(Peer peer) {
  return region_.segment_header(peer).heartbeat_count.load(std::memory_order_relaxed);
}

std::string ShmTransport::exit_reason(Peer peer) {
  return state(peer) == PeerState::kRaised ? region_.segment_header(peer).exit_reason : "";
}

void ShmTransport::fence(Peer peer) {
  PeerState alive = PeerState::kAlive;
  region_.segment_header(peer).state.compare_exchange_strong(alive, PeerState::kFenced);
}

void ShmTransport::forget(Peer peer) {
  Pair& pair = pair_with(peer);
  pair.forgotten = true;
  while (!pair.staged.empty()) reclaim_buffer(peer, pair.staged.back());
  // A fenced peer may yet wake up and mark its cells as taken, so those are never used again.
  if (state(peer) != PeerState::kFenced) queue_.reclaim_all(peer);
}

}  // namespace ringway::shm
