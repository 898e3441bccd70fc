// Tagged messages between two ranks.
//
// A small message is sent at once (eager), as long as its sender has allowance left with the
// receiver. Otherwise only its envelope travels (an offer). When that meets its receive, the
// receiver either reads the payload from the sender's memory, or asks for it in chunks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <unordered_map>
#include <vector>

#include "engine/config.hpp"
#include "engine/context.hpp"
#include "engine/driver.hpp"
#include "engine/mailbox.hpp"
#include "engine/outbox.hpp"
#include "engine/transport.hpp"

namespace ringway {

class Messages {
 public:
  Messages(Transport& transport, Outbox& outbox, Driver& driver, const Config& config);

  void start(Send& send);
  void start(Receive& receive);
  // Takes back a request that no peer has seen. False if it is too late.
  bool withdraw(Send& send, const FaultPtr& why);
  bool withdraw(Receive& receive, const FaultPtr& why);

  // `context` is null if the group is closed or revoked.
  void on_frame(Context* context, Peer peer, const Header& header, Payload payload);
  bool push() {
    const bool sent = !sending_.empty() && push_sends();
    return (!reading_.empty() && push_reads()) || sent;
  }
  [[nodiscard]] bool busy() const { return !reading_.empty(); }

  // Whether a request of the group depends on that rank.
  bool awaits(Context& context, int rank);
  // That member will send and receive nothing new.
  void on_farewell(Context& context, int rank);
  // This rank will not: ends unmatched receives, and drops unreceived messages.
  void close(Context& context, const FaultPtr& why);
  // Ends all the group's requests.
  void fail(Context& context, const FaultPtr& why);

 private:
  // The traffic with one peer, over all groups.
  struct Link {
    std::deque<Send*> unannounced;
    std::deque<Send*> flowing;       // their chunks are due
    std::deque<ArrivalPtr> filling;  // chunks are due for these
    size_t spent = 0;                // of our allowance with the peer
    size_t owed = 0;                 // to the peer's allowance with us
    bool listed = false;             // in sending_
  };

  Link& link(Peer peer);
  void list(Peer peer);
  bool push_sends();
  bool announce(Peer peer, Link& to, Send& send);
  bool send_dtype_name(Peer peer, const Send& send);
  bool send_chunk(Peer peer, Send& send, FrameType type);
  void send_to_self(Send& send);
  Send* take_offer(uint64_t id);
  void fail_sends(const std::function<bool(const Send&)>& chosen, const FaultPtr& why,
                  bool flowing_too);

  void on_envelope(Context& context, Peer peer, const Header& header, Payload payload);
  void on_chunk(Peer peer, uint64_t id, Payload payload);
  void place(const ArrivalPtr& arrival, Receive* receive);
  bool accept(const ArrivalPtr& arrival, Receive& receive);
  static bool stash(Arrival& arrival);
  void fetch(const ArrivalPtr& arrival);
  void grant(const ArrivalPtr& arrival);
  bool push_reads();
  void complete(Arrival& arrival);
  void deliver(Receive& receive);
  void refund(Peer peer, size_t size);

  Transport& transport_;
  Outbox& outbox_;
  Driver& driver_;
  const Config& config_;
  const size_t allowance_;  // unreceived eager bytes that one peer may have with another
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Peer> sending_;
  std::unordered_map<uint64_t, Send*> offers_;
  std::deque<ArrivalPtr> reading_;
  uint64_t last_id_;
};

}  // namespace ringway
