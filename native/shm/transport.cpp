#include "shm/transport.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace ringway::shm {
namespace {

// A lease is an offset in lines, and in its low bits, whose seat that is in.
enum Home : uint8_t { kStagingOfSender = 1, kSlotOfLowerPeer = 2, kSlotOfHigherPeer = 3 };

constexpr Lease make_lease(Home home, size_t offset) {
  return static_cast<Lease>(offset / kLine) << 2 | home;
}
constexpr Home home_of(Lease lease) { return static_cast<Home>(lease & 3); }
constexpr size_t offset_of(Lease lease) { return size_t{lease >> 2} * kLine; }

// When there are not boxes enough for all peers, they go to those that first send this many.
constexpr uint32_t kRecordsBeforeBox = 16;
// Beyond these, a rank returns slots, so that traffic in one direction can go on.
constexpr size_t kSlotsKept = kSlotsPerBox + kSlotsPerBox / 2;
// Staged payloads under way to one peer at which it counts as congested.
constexpr size_t kEnoughStaged = 8;
constexpr int kRecordsPerPoll = 32;

constexpr size_t bell_of(Sleeper who) { return who == Sleeper::kCaller ? 0 : 1; }

std::span<const std::byte> payload_after(const Record& record) {
  const bool follows = record.type == Label::Type::kFrame && record.place == kNoLease;
  return {reinterpret_cast<const std::byte*>(&record + 1), follows ? record.length : size_t{0}};
}

Label news(Label::Type type, uint32_t place) {
  Label label{};
  label.type = type;
  label.place = place;
  return label;
}

bool read_guarded(int pid, const Loan& loan, size_t offset, std::span<std::byte> into) {
  uint64_t guard = 0;
  const iovec local[] = {{into.data(), into.size()}, {&guard, sizeof guard}};
  const iovec remote[] = {{std::bit_cast<void*>(loan.address + offset), into.size()},
                          {std::bit_cast<void*>(loan.guard_address), sizeof guard}};
  const ssize_t done = process_vm_readv(pid, local, 2, remote, 2, 0);
  return std::cmp_equal(done, into.size() + sizeof guard) && guard == loan.guard;
}

// TSan has no model of fences. This one orders no data, only a wake-up.
void full_fence() {
#if !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace

bool can_read(int pid, uint64_t address, uint64_t value) {
  return read_guarded(pid, {address, address, value}, 0, {});
}

SharedMemory::SharedMemory(int descriptor, const Config& config)
    : self_(config.self),
      inline_limit_(std::min(config.inline_limit, kMostInline)),
      region_(descriptor, config),
      seat_(region_.seat(self_)),
      bells_{Doorbell(seat_.bells[0]), Doorbell(seat_.bells[1])},
      queue_(region_, config),
      staging_(region_.geometry.staging_size),
      links_(static_cast<size_t>(config.peers)) {
  seat_.pid = getpid();
  inboxes_.reserve(region_.geometry.boxes);
  if (links_.size() - 1 > region_.geometry.boxes) {
    for (Link& to : links_) to.until_box = kRecordsBeforeBox;
  }
}

std::byte* SharedMemory::address(Lease place, Peer sender, Peer receiver) const {
  const Home home = home_of(place);
  const Peer slots =
      home == kSlotOfLowerPeer ? std::min(sender, receiver) : std::max(sender, receiver);
  return region_.at(home == kStagingOfSender ? sender : slots, offset_of(place));
}

// Sending

bool SharedMemory::has_room(Peer to, size_t payload, size_t cells) {
  Link& with = link(to);
  if (with.forgotten) return true;
  if (!with.box && !with.boxless && with.until_box == 0 && queue_.has_room(to, cells)) {
    claim_box(to);
  }
  if (with.box ? with.box->has_room(payload) : queue_.has_room(to, cells)) return true;
  stuck_on_ = to;
  return false;
}

// The news goes through the queue, behind all that went before, which keeps the order.
void SharedMemory::claim_box(Peer to) {
  const Geometry& geometry = region_.geometry;
  Link& with = link(to);
  const uint32_t index = region_.seat(to).boxes_claimed.fetch_add(1, std::memory_order_relaxed);
  with.boxless = index >= geometry.boxes;
  if (with.boxless) return;
  write(to, news(Label::Type::kBox, index));
  const size_t start = geometry.boxes_at + index * geometry.box_size;
  with.box = std::make_unique<BoxWriter>(region_.get<Box>(to, start));
  for (size_t slot = 1; slot <= kSlotsPerBox; ++slot) {
    ++with.warm;  // nobody has read it
    with.slots.push_back(make_lease(to < self_ ? kSlotOfLowerPeer : kSlotOfHigherPeer,
                                    start + geometry.box_size - slot * geometry.slot_size));
  }
}

std::byte* SharedMemory::reserve(std::span<const Peer> to, size_t length) {
  // What fits in the record's own line is never worth a buffer. Beyond that, a warm slot is best.
  Link& first = link(to[0]);
  const bool warm = to.size() == 1 && first.warm > 0;
  bool small = length <= kLine - sizeof(Record) || (length * to.size() <= inline_limit_ && !warm) ||
               (to.size() > 1 && length <= std::min(inline_limit_, Cell::kPayload));
  if (small && length > Cell::kPayload) {
    small = std::ranges::all_of(to, [&](Peer peer) { return link(peer).box != nullptr; });
  }
  for (const Peer peer : to) {
    if (!has_room(peer, small ? length : 0, to.size())) return nullptr;
  }
  length_ = static_cast<uint32_t>(length);
  if (small) {
    place_ = kNoLease;
    return small_.data();
  }

  const Geometry& geometry = region_.geometry;
  filler_ = &first.filler;
  if (to.size() == 1 && !first.slots.empty() && length <= geometry.slot_size) {
    place_ = first.slots.back();
    first.slots.pop_back();
    if (first.warm > 0) {
      --first.warm;
      filler_ = nullptr;
    }
  } else if (const std::optional<size_t> start = staging_.allocate(length, to.size())) {
    place_ = make_lease(kStagingOfSender, geometry.staging_at + *start);
  } else {
    stuck_on_ = to[0];
    return nullptr;
  }
  return address(place_, self_, to[0]);
}

std::byte* SharedMemory::reserve_in_place(Peer to, const Payload& payload) {
  if (home_of(payload.lease) < kSlotOfLowerPeer || !has_room(to, 0, 1)) return nullptr;
  place_ = payload.lease;
  length_ = payload.length;
  filler_ = nullptr;
  return address(place_, self_, to);
}

void SharedMemory::fill(std::byte* room, const std::byte* data, size_t length) {
  if (length > Filler::kSmallest && filler_ != nullptr) {
    filler_->fill(kernels_, room, data, length);
  } else {
    kernels_.copy(room, data, length);
  }
}

[[gnu::flatten]] void SharedMemory::post(Peer to, const Header& header) {
  Link& with = link(to);
  if (home_of(place_) == kStagingOfSender) with.staged.push_back(place_);
  if (with.forgotten) [[unlikely]] {
    return forget(to);
  }
  const Label label{
      .length = length_ & 0xffffffU, .type = Label::Type::kFrame, .lap = 0, .place = place_};
  write(to, label, header, {small_.data(), place_ == kNoLease ? length_ : 0});
}

void SharedMemory::write(Peer to, Label label, const Header& header,
                         std::span<const std::byte> payload) {
  Link& with = link(to);
  if (with.box) {
    with.box->write(label, header, payload);
  } else {
    queue_.write(to, {label, header}, payload);
    if (with.until_box > 0) --with.until_box;
  }
  note(to);
}

bool SharedMemory::congested(Peer to) {
  const Link& with = link(to);
  if (with.staged.size() < kEnoughStaged) return false;
  stuck_on_ = to;
  return true;
}

// Receiving

bool SharedMemory::poll(Sink& sink) {
  if (left_) return false;  // peers are reusing what they sent us
  bool moved = queue_.read([&](Peer from, const Record& record) {
    deliver(sink, from, record);
    note(from);  // it may be waiting for the cell
  });
  for (auto& [from, reader] : inboxes_) {
    for (int count = 0; count < kRecordsPerPoll; ++count) {
      const Record* const record = reader.peek();
      if (record == nullptr) break;
      deliver(sink, from, *record);
      const bool was_frame = record->type == Label::Type::kFrame;
      if (reader.pop(payload_after(*record).size())) note(from);
      moved = true;
      if (was_frame) break;  // a look at the next line would take it from the writer
    }
  }
  if (!debtors_.empty()) std::erase_if(debtors_, [&](Peer peer) { return pay_back(peer); });
  return moved;
}

Glimpse SharedMemory::peek(Peer from) {
  Link& with = link(from);
  if (with.inbox == nullptr || with.forgotten || left_) return {&Glimpse::kUnknown};
  while (const Record* const record = with.inbox->peek()) {
    if (record->type == Label::Type::kFrame) return {&record->header, payload_of(*record, from)};
    take_back(from, record->place);  // the only news that comes through a box
    if (with.inbox->pop(0)) note(from);
  }
  return {};
}

uint16_t SharedMemory::take(Peer from) {
  BoxReader& inbox = *link(from).inbox;
  const Record& record = *inbox.peek();
  const uint16_t credit = record.header.credit;
  if (record.place != kNoLease) release(from, record.place);
  if (inbox.pop(payload_after(record).size())) note(from);
  return credit;
}

const std::byte* SharedMemory::payload_of(const Record& record, Peer from) const {
  if (record.place == kNoLease) return payload_after(record).data();
  return address(record.place, from, self_);
}

void SharedMemory::deliver(Sink& sink, Peer from, const Record& record) {
  if (link(from).forgotten) return;
  const Geometry& geometry = region_.geometry;
  switch (Label::Type{record.type}) {
    case Label::Type::kFrame:
      return sink.on_frame(from, record.header,
                           {payload_of(record, from), record.length, record.place});
    case Label::Type::kReturn:
      return take_back(from, record.place);
    case Label::Type::kBox: {
      const size_t start = geometry.boxes_at + record.place * geometry.box_size;
      inboxes_.push_back({from, BoxReader(region_.get<Box>(self_, start))});
      link(from).inbox = &inboxes_.back().reader;
    }
  }
}

void SharedMemory::take_back(Peer from, Lease place) {
  Link& with = link(from);
  if (home_of(place) == kStagingOfSender) {
    with.staged.erase(std::ranges::find(with.staged, place));
    staging_.release(offset_of(place) - region_.geometry.staging_at);
  } else {
    with.slots.insert(with.slots.begin(), place);  // the peer read it last, so it is cold
  }
}

void SharedMemory::release(Peer from, Lease lease) {
  Link& with = link(from);
  if (home_of(lease) != kStagingOfSender) {
    with.slots.push_back(lease);
    ++with.warm;
    if (with.slots.size() <= (with.box ? kSlotsKept : kSlotsKept - kSlotsPerBox)) return;
    lease = with.slots.front();
    with.slots.erase(with.slots.begin());
    with.warm = std::min(with.warm, with.slots.size());
  }
  with.to_return.push_back(lease);
  if (with.to_return.size() == 1 && !pay_back(from)) debtors_.push_back(from);
}

// Says whether all is returned.
bool SharedMemory::pay_back(Peer to) {
  Link& with = link(to);
  for (; !with.to_return.empty(); with.to_return.pop_back()) {
    if (!has_room(to, 0, 1)) return false;
    if (!with.forgotten) write(to, news(Label::Type::kReturn, with.to_return.back()));
  }
  return true;
}

bool SharedMemory::read(Peer from, const Loan& loan, size_t offset, std::span<std::byte> into) {
  return read_guarded(region_.seat(from).pid, loan, offset, into);
}

// Sleeping. A sleeper declares itself and then polls; a writer writes and then looks for a
// sleeper. With a fence in the middle of each, at least one of them sees the other.

void SharedMemory::note(Peer peer) {
  if (!std::exchange(link(peer).noted, true)) to_ring_.push_back(peer);
}

void SharedMemory::flush() {
  if (to_ring_.empty()) return;
  full_fence();
  for (const Peer peer : to_ring_) {
    link(peer).noted = false;
    std::atomic<Sleeper>& sleeper = region_.seat(peer).sleeper;
    if (sleeper.load(std::memory_order_relaxed) != Sleeper::kNobody) {
      ring(peer, sleeper.exchange(Sleeper::kNobody));
    }
  }
  to_ring_.clear();
}

void SharedMemory::ring(Peer peer, Sleeper who) {
  if (who != Sleeper::kNobody) bells_[0].ring(region_.seat(peer).bells[bell_of(who)]);
}

void SharedMemory::declare(Sleeper who) {
  seat_.sleeper.store(who, std::memory_order_release);
  if (who == Sleeper::kNobody) return;
  full_fence();
  // A peer that is computing would otherwise make room only at its next tick.
  if (stuck_on_ >= 0) ring(std::exchange(stuck_on_, -1), Sleeper::kBackground);
}

void SharedMemory::sleep(Sleeper who, std::chrono::nanoseconds limit, int also) {
  bells_[bell_of(who)].sleep(limit, also);
}

// Life and death

void SharedMemory::attach() {
  lifeline_.hold(seat_.lifeline);
  beat();
}

void SharedMemory::leave(Presence how, std::string_view last_words) {
  left_ = true;
  debtors_.clear();
  last_words.copy(seat_.last_words, sizeof seat_.last_words - 1);
  Presence here = Presence::kHere;
  seat_.presence.compare_exchange_strong(here, how);
}

Presence SharedMemory::presence(Peer peer) {
  const Seat& seat = region_.seat(peer);
  const bool cut = Lifeline::is_cut(seat.lifeline);  // first, as a clean exit cuts it too
  const Presence presence = seat.presence.load();
  return cut && presence == Presence::kHere ? Presence::kCrashed : presence;
}

uint64_t SharedMemory::pulse(Peer peer) {
  return region_.seat(peer).pulse.load(std::memory_order_relaxed);
}

std::string SharedMemory::last_words(Peer peer) {
  return presence(peer) == Presence::kRaised ? region_.seat(peer).last_words : "";
}

void SharedMemory::fence(Peer peer) {
  Presence here = Presence::kHere;
  region_.seat(peer).presence.compare_exchange_strong(here, Presence::kFenced);
}

void SharedMemory::forget(Peer peer) {
  Link& with = link(peer);
  with.forgotten = true;
  while (!with.staged.empty()) take_back(peer, with.staged.back());
  // A fenced peer may yet wake up and mark its cells as taken, so those are never used again.
  if (presence(peer) != Presence::kFenced) queue_.reclaim_all(peer);
}

}  // namespace ringway::shm
