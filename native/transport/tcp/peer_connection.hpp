// PeerConnection is the reliable connection to one peer over TCP. It consists of rails, each of
// which is one TCP connection between a pair of network interfaces.
//
// It dials the candidates, best first, and replaces rails that break or go silent. Small frames
// take the fastest rail, and large ones are striped over all rails. sequence.hpp describes how
// frames survive the loss of a rail.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/config.hpp"
#include "transport/tcp/handshake.hpp"
#include "transport/tcp/link_state.hpp"
#include "transport/tcp/rail.hpp"
#include "transport/tcp/sequence.hpp"
#include "transport/tcp/setup.hpp"
#include "transport/tcp/striping.hpp"
#include "transport/transport.hpp"

namespace ringway::tcp {

// The state that all connections of a rank share.
struct SharedState {
  const Config config;
  Setup setup;
  Poller poller;
  BufferPool buffers;
  bool evicted = false;                       // a peer has reported that it fenced this rank
  std::vector<std::vector<LinkState>> links;  // one for each candidate in Setup::routes
};

class PeerConnection {
 public:
  PeerConnection(SharedState& shared, Peer peer);

  void send(Fragment::Type type, const Header& header, const Buffer& payload, uint32_t length);
  bool write();
  // Reads and writes the socket with that descriptor, or all rails that are up if it is -1. Returns
  // whether anything happened.
  bool serve(int descriptor);
  // Returns the next complete frame, in order. After taking the last one, call
  // `acknowledge_if_due`.
  std::optional<ReceiveWindow::Frame> take();
  void acknowledge_if_due();
  void tick(double elapsed);
  // Adds the handshakes that this connection has dialled to LinkState::dials.
  void count_dials();

  // Takes over a connection that the peer has dialled and authenticated.
  void adopt(std::unique_ptr<Handshake> handshake);
  // Closes all rails for good, because the peer has departed or is fenced.
  void close();

  [[nodiscard]] const SendWindow& send_window() const { return send_window_; }
  [[nodiscard]] size_t rails_up() const { return up_.size(); }
  [[nodiscard]] bool has_queue() const;
  [[nodiscard]] bool has_handshake() const;
  [[nodiscard]] std::vector<Path> paths() const;

  const Peer peer;
  PeerState state = PeerState::kAlive;
  std::string exit_reason;
  uint64_t heartbeat_count = 0;
  bool scheduled = false;  // the connection is in TcpTransport::to_write_

 private:
  // A candidate for a rail, and its current state.
  struct RailState {
    const Candidate& candidate;
    LinkState& link;
    std::unique_ptr<Rail> rail;
    std::unique_ptr<Handshake> dialled;
    std::unique_ptr<Handshake> accepted;
    std::string why;     // why it last failed
    double backoff = 0;  // seconds until it may be dialled again
    double next_backoff = 0;
    bool worked = false;  // it has been up at least once
  };

  [[nodiscard]] bool share_interface(size_t a, size_t b) const;
  [[nodiscard]] Hello make_hello(size_t index) const;
  void dial_eligible();
  void tick_rail(size_t index, double elapsed);
  void advance(size_t index, std::unique_ptr<Handshake>& handshake);
  void fail_handshake(size_t index, std::unique_ptr<Handshake>& handshake);
  void bring_up(size_t index, Handshake& handshake);
  void take_down(size_t index, std::string why);
  void take_down_broken();
  void dispatch(SendWindow::Part& part, size_t index);
  void dispatch_unassigned();
  std::vector<RailLoad> measure_rails();
  // Returns the acknowledgement number for a fragment that is about to be queued.
  uint32_t acknowledge();
  void heartbeat(Rail& rail);

  SharedState& shared_;
  std::vector<RailState> rail_states_;
  std::vector<size_t> up_;  // indices of the rails that are up, the fastest first
  SendWindow send_window_;
  std::optional<ReceiveWindow> receive_window_;  // set by the first Hello
  size_t unacknowledged_ = 0;  // bytes taken since the last acknowledgement was sent
  // Seconds since the connection was created, without those in which it was queued.
  double age_ = 0;
  bool queued_ = false;  // it waits for other handshakes on a link that delivers
  double since_received_ = 0;
  bool closed_ = false;
};

}  // namespace ringway::tcp
