// PointToPoint sends and receives tagged messages, with the two protocols that MPI libraries use.
//
// Eager: a small message is sent at once, as long as the sender has credit left with the receiver.
// Otherwise the sender sends only the envelope, as a request to send (kRts). When that matches a
// receive, the receiver either reads the payload from the sender's memory and replies with kFin, or
// replies with clear to send (kCts) and gets the payload in chunks.
//
// A sender may lack credit only because that credit is still on its way back. So the receiver also
// fetches one small message of each sender before its receive, as the *overflow* message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "engine/config.hpp"
#include "engine/context.hpp"
#include "engine/control_queue.hpp"
#include "engine/match_queue.hpp"
#include "engine/progress.hpp"
#include "engine/transfer_policy.hpp"
#include "transport/transport.hpp"

namespace ringway {

class PointToPoint {
 public:
  PointToPoint(Transport& transport, ControlQueue& control_queue, Progress& progress,
               const Config& config);

  void start(Send& send);
  void start(Receive& receive);
  void start(Probe& probe);
  // Whether the probe would be done at once. If not, this prepares for a message from its source.
  bool is_ready(const Probe& probe);
  // Ends a request that no peer has seen, with the fault `why`. Returns false if it is too late.
  bool withdraw(Send& send, const FaultPtr& why);
  bool withdraw(Receive& receive, const FaultPtr& why);
  bool withdraw(Probe& probe, const FaultPtr& why);

  // `context` is null if the group is closed or revoked.
  void on_frame(Context* context, Peer peer, const Header& header, Payload payload);
  // Moves queued sends, direct reads and receives forward. Returns whether anything happened.
  bool push() {
    const bool sent = !sending_.empty() && push_sends();
    const bool read = !reading_.empty() && push_reads();
    return (!continuing_.empty() && continue_receives()) || read || sent;
  }
  [[nodiscard]] bool busy() const { return !reading_.empty(); }

  // Calls Transport::demand_progress for the peers that must act before a transfer can go on.
  void demand_progress();

  // Whether a request of the group waits for that rank.
  bool awaits(Context& context, int rank);
  // Fails the requests that wait for a member that has closed the group.
  void on_close(Context& context, int rank);
  // Fails unmatched receives and drops unreceived messages, when this rank closes the group.
  void close(Context& context, const FaultPtr& why);
  // Fails all the group's sends and receives.
  void fail(Context& context, const FaultPtr& why);

 private:
  // The traffic with one peer, over all groups.
  struct PeerTraffic {
    TransferPolicy transfer_policy;
    // Sends whose envelope waits for room in the transport.
    std::deque<Send*> unsent;
    std::deque<Send*> streaming;         // sends that have chunks left to send
    std::deque<IncomingPtr> incomplete;  // messages that still expect chunks
    // The messages that came as kSmallRts and have not been fetched, by id and so oldest first.
    std::map<uint64_t, IncomingPtr> unfetched;
    IncomingPtr overflow;    // the one of them that was fetched, until it is received
    size_t credit_used = 0;  // of this rank's eager budget with the peer
    size_t credit_owed = 0;  // to the peer, for eager messages that were received
    bool scheduled = false;  // in sending_
    bool local = false;
    size_t frame_limit = 0;
    size_t pending_rts = 0;  // how many sends wait for kCts or kFin
    bool engaged = false;    // in engaged_
  };

  PeerTraffic& traffic(Peer peer) {
    PeerTraffic* const known = traffic_[static_cast<size_t>(peer)].get();
    return known != nullptr ? *known : add_traffic(peer);
  }
  PeerTraffic& add_traffic(Peer peer);
  void schedule(Peer peer);
  void engage(Peer peer);
  void add_pending_rts(Peer peer, Send& send);
  bool push_sends();
  void finish_transfer(Send& send, bool direct);
  bool send_envelope(Peer peer, PeerTraffic& to, Send& send);
  bool send_rts(Peer peer, Send& send, FrameType type);
  void send_other_chunks(Peer peer, Send& send);
  void queue_unsent(Peer peer, Send& send);
  bool send_dtype_name(Peer peer, const Send& send);
  bool send_chunk(Peer peer, Send& send, FrameType type);
  void send_to_self(Send& send);
  Send* take_pending_rts(uint64_t id);
  void fail_sends(const std::function<bool(const Send&)>& chosen, const FaultPtr& why,
                  bool streaming_too);

  void on_envelope(Context& context, Peer peer, const Header& header, Payload payload);
  void add_message(Context& context, Peer peer, const Header& header, Payload payload,
                   Receive* receive);
  void on_other_frame(Context* context, Peer peer, const Header& header, Payload payload);
  void send_credit(Peer peer);
  bool deliver_whole(Receive& receive, const Address& from, const Datatype& type, Payload payload);
  void on_chunk(Peer peer, uint64_t id, Payload payload);
  bool store_chunk(IncomingMessage& message, Payload payload);
  void match_or_queue(const IncomingPtr& message, Receive* receive);
  void connect_to_source(Context& context, const Address& wanted);
  void answer(Probe& probe, IncomingMessage& message);
  bool accept(const IncomingPtr& message, Receive& receive);
  static bool allocate_temp(IncomingMessage& message, bool on_heap = false);
  void fetch(const IncomingPtr& message);
  bool fetch_overflow(PeerTraffic& from);
  void release_budget(IncomingMessage& message);
  void send_cts(const IncomingPtr& message);
  bool push_reads();
  void complete(IncomingMessage& message);
  void deliver(Receive& receive);
  bool expect_next_message(Receive& receive);
  bool continue_receives();
  void fail_posted(Receive& receive, const FaultPtr& why);
  void return_credit(Peer peer, size_t size);

  Transport& transport_;
  ControlQueue& control_queue_;
  Progress& progress_;
  const Config& config_;
  const size_t credit_batch_;  // credit is returned once this much is owed; equal on all ranks
  const size_t eager_budget_;  // the most unreceived eager bytes from one peer to another
  std::vector<std::unique_ptr<PeerTraffic>> traffic_;
  // The peers that have queued sends, or room for an overflow message.
  std::vector<Peer> sending_;
  // The peers with which a transfer may be unfinished.
  std::vector<Peer> engaged_;
  // The sends that wait for kCts or kFin, by id.
  std::unordered_map<uint64_t, Send*> pending_rts_;
  // The messages that are being read from their sender's memory.
  std::deque<IncomingPtr> reading_;
  // The receives that have had one of several messages, and are yet to look for the next.
  std::vector<Receive*> continuing_;
  uint64_t last_id_;
};

}  // namespace ringway
