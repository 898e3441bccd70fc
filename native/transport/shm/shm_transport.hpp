// ShmTransport carries frames between the ranks of one host, through shared memory.
//
// Each frame is a record in a fast box of the receiver, or in its shared queue while the sender has
// no fast box. A small payload is stored inline, after its record. A larger one goes in a slot, or
// else in the sender's staging area.
//
// A slot belongs to a pair of ranks. It stays with the rank that read it last, and carries that
// rank's next payload back. Such a slot is "warm": its lines are already in the writer's cache, and
// move between the cores once per payload. In a buffer that only one side writes they move twice,
// at half the speed.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "engine/config.hpp"
#include "transport/shm/copy_policy.hpp"
#include "transport/shm/doorbell.hpp"
#include "transport/shm/fast_box.hpp"
#include "transport/shm/liveness_futex.hpp"
#include "transport/shm/segment.hpp"
#include "transport/shm/shared_queue.hpp"
#include "transport/shm/staging.hpp"
#include "transport/transport.hpp"

namespace ringway::shm {

// Whether this process may read the memory of process `pid`, in which `address` holds `value`.
bool can_read(int pid, uint64_t address, uint64_t value);

class ShmTransport final : public Transport {
 public:
  // The file behind `descriptor` holds a segment for each peer. The caller closes the descriptor.
  ShmTransport(int descriptor, const Config& config);

  std::byte* reserve(std::span<const Peer> to, size_t length) override;
  std::byte* reserve_in_place(Peer to, const Payload& payload) override;
  void fill(std::byte* room, const std::byte* data, size_t length) override;
  void post(Peer to, const Header& header) override;
  bool congested(Peer to) override;
  void flush() override;
  [[nodiscard]] bool busy() const override { return !pending_returns_.empty(); }
  bool poll(FrameHandler& handler) override;
  void release(Peer from, Lease lease) override;
  FrameView peek(Peer from) override;
  uint16_t take(Peer from) override;
  bool read(Peer from, const RemoteBuffer& remote_buffer, size_t offset,
            std::span<std::byte> into) override;

  void arm_wakeup(Waiter who) override;
  void sleep(Waiter who, std::chrono::nanoseconds limit) override { sleep(who, limit, -1); }
  // Like the other `sleep`, but also wakes when the descriptor `also` is readable.
  void sleep(Waiter who, std::chrono::nanoseconds limit, int also);
  void wake(Waiter who) override { ring(self_, who); }
  bool defer_progress() override;
  void resume_progress() override;
  void demand_progress(Peer from) override;
  void end_demands() override;

  void attach() override;
  void heartbeat() override { own_header_.heartbeat_count.fetch_add(1, std::memory_order_relaxed); }
  void leave(PeerState how, std::string_view exit_reason) override;
  PeerState state(Peer peer) override;
  uint64_t heartbeat_count(Peer peer) override;
  std::string exit_reason(Peer peer) override;
  void fence(Peer peer) override;
  [[nodiscard]] bool fenced() const override {
    return own_header_.state.load() == PeerState::kFenced;
  }
  void forget(Peer peer) override;

 private:
  // The state of the traffic with one peer.
  struct Pair {
    std::unique_ptr<FastBoxWriter> box;
    FastBoxReader* inbox = nullptr;
    std::vector<Lease> slots;  // the slots that this rank holds, the last one read at the back
    size_t warm = 0;           // how many of the slots at the back this rank read last
    CopyPolicy copy_policy;
    std::vector<Lease> staged;  // spans of this rank's staging area that the peer holds
    std::vector<Lease> to_return;
    uint32_t records_until_box = 0;  // records to send before acquiring a fast box
    bool no_box_left = false;        // the peer had no free fast box
    bool needs_wakeup = false;       // in to_ring_
    bool demanded = false;           // in demanded_
    bool forgotten = false;
  };
  struct Inbox {
    Peer from;
    FastBoxReader reader;
  };

  Pair& pair_with(Peer peer) { return pairs_[static_cast<size_t>(peer)]; }
  [[nodiscard]] std::byte* address(Lease location, Peer sender, Peer receiver) const;
  bool has_room(Peer to, size_t payload, size_t cells);
  void acquire_box(Peer to);
  void write(Peer to, RecordHeader record_header, const Header& header = {},
             std::span<const std::byte> payload = {});
  bool return_buffers(Peer to);
  [[nodiscard]] const std::byte* payload_of(const Record& record, Peer from) const;
  void deliver(FrameHandler& handler, Peer from, const Record& record);
  void reclaim_buffer(Peer from, Lease location);
  void mark_for_wakeup(Peer peer);
  void ring(Peer peer, Waiter who);

  const Peer self_;
  const size_t inline_limit_;
  const Kernels& kernels_ = best_kernels();
  const Region region_;
  SegmentHeader& own_header_;
  std::array<Doorbell, 2> doorbells_;
  LivenessFutex liveness_;
  SharedQueue queue_;
  Staging staging_;
  std::vector<Pair> pairs_;
  std::vector<Inbox> inboxes_;  // never reallocated, because `pairs_` points into it
  std::vector<Peer> to_ring_;
  std::vector<Peer> demanded_;         // the peers whose progress this rank demands
  std::vector<Peer> pending_returns_;  // peers whose buffers wait for room to be returned
  bool left_ = false;
  Peer blocked_on_ = -1;  // the last peer for which there was no room

  // The payload between `reserve` and `post`.
  Lease location_ = kNoLease;
  uint32_t length_ = 0;
  CopyPolicy* copy_policy_ = nullptr;  // set if a peer read the buffer last
  alignas(kLine) std::array<std::byte, kMaxInline> small_{};
};

}  // namespace ringway::shm
