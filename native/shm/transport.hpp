// The transport between the ranks of one host.
//
// Records go through a fast box, or the fallback queue until the peer has given us one. Small
// payloads travel with their record. Larger ones go in a slot, or else in the sender's staging.
//
// A slot belongs to a pair of ranks, and stays with whichever read it last, to carry that one's
// next payload back. Its lines are then in the writer's cache already, and cross between the cores
// once per payload. In a buffer that only one side writes they cross twice, at half the speed.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "engine/config.hpp"
#include "engine/transport.hpp"
#include "shm/box.hpp"
#include "shm/doorbell.hpp"
#include "shm/filler.hpp"
#include "shm/lifeline.hpp"
#include "shm/queue.hpp"
#include "shm/seat.hpp"
#include "shm/staging.hpp"

namespace ringway::shm {

// Whether this process may read that one's memory: there, `address` holds `value`.
bool can_read(int pid, uint64_t address, uint64_t value);

class SharedMemory final : public Transport {
 public:
  // The file behind `descriptor` holds a seat for each peer. The caller closes it.
  SharedMemory(int descriptor, const Config& config);

  std::byte* reserve(std::span<const Peer> to, size_t length) override;
  std::byte* reserve_in_place(Peer to, const Payload& payload) override;
  void fill(std::byte* room, const std::byte* data, size_t length) override;
  void post(Peer to, const Header& header) override;
  bool congested(Peer to) override;
  void flush() override;
  [[nodiscard]] bool busy() const override { return !debtors_.empty(); }
  bool poll(Sink& sink) override;
  void release(Peer from, Lease lease) override;
  Glimpse peek(Peer from) override;
  uint16_t take(Peer from) override;
  bool read(Peer from, const Loan& loan, size_t offset, std::span<std::byte> into) override;

  void declare(Sleeper who) override;
  void sleep(Sleeper who, std::chrono::nanoseconds limit) override { sleep(who, limit, -1); }
  // Also wakes when that descriptor is readable.
  void sleep(Sleeper who, std::chrono::nanoseconds limit, int also);
  void wake(Sleeper who) override { ring(self_, who); }

  void attach() override;
  void beat() override { seat_.pulse.fetch_add(1, std::memory_order_relaxed); }
  void leave(Presence how, std::string_view last_words) override;
  Presence presence(Peer peer) override;
  uint64_t pulse(Peer peer) override;
  std::string last_words(Peer peer) override;
  void fence(Peer peer) override;
  [[nodiscard]] bool fenced() const override { return seat_.presence.load() == Presence::kFenced; }
  void forget(Peer peer) override;

 private:
  struct Link {
    std::unique_ptr<BoxWriter> box;
    BoxReader* inbox = nullptr;
    std::vector<Lease> slots;  // that we hold, the one read last at the back
    size_t warm = 0;           // how many at the back we were the last to read
    Filler filler;
    std::vector<Lease> staged;  // spans of our staging that it has yet to return
    std::vector<Lease> to_return;
    uint32_t until_box = 0;  // records to send before we claim one
    bool boxless = false;    // it had none left
    bool noted = false;      // in to_ring_
    bool forgotten = false;
  };
  struct Inbox {
    Peer from;
    BoxReader reader;
  };

  Link& link(Peer peer) { return links_[static_cast<size_t>(peer)]; }
  [[nodiscard]] std::byte* address(Lease place, Peer sender, Peer receiver) const;
  bool has_room(Peer to, size_t payload, size_t cells);
  void claim_box(Peer to);
  void write(Peer to, Label label, const Header& header = {},
             std::span<const std::byte> payload = {});
  bool pay_back(Peer to);
  [[nodiscard]] const std::byte* payload_of(const Record& record, Peer from) const;
  void deliver(Sink& sink, Peer from, const Record& record);
  void take_back(Peer from, Lease place);
  void note(Peer peer);
  void ring(Peer peer, Sleeper who);

  const Peer self_;
  const size_t inline_limit_;
  const Kernels& kernels_ = best_kernels();
  const Region region_;
  Seat& seat_;
  std::array<Doorbell, 2> bells_;
  Lifeline lifeline_;
  Queue queue_;
  Staging staging_;
  std::vector<Link> links_;
  std::vector<Inbox> inboxes_;  // reserved in full, as links point into it
  std::vector<Peer> to_ring_;
  std::vector<Peer> debtors_;  // peers whose buffers we have had no room to return
  bool left_ = false;
  Peer stuck_on_ = -1;  // the last peer for which there was no room

  // The payload between `reserve` and `post`.
  Lease place_ = kNoLease;
  uint32_t length_ = 0;
  Filler* filler_ = nullptr;  // if the buffer was last read by a peer
  alignas(kLine) std::array<std::byte, kMostInline> small_{};
};

}  // namespace ringway::shm
