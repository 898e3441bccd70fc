// TcpTransport carries frames to remote peers. It owns this rank's listeners and a PeerConnection
// for each peer that has been used, and polls all their sockets with one epoll set.
//
// It has no doorbells or liveness of its own, so it does not implement Transport. Router combines
// it with shared memory.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "engine/config.hpp"
#include "transport/tcp/peer_connection.hpp"
#include "transport/transport.hpp"

namespace ringway::tcp {

class TcpTransport {
 public:
  TcpTransport(const Config& config, Setup setup);

  // Returns the connection to a peer, and creates it if need be. It dials on its first send or
  // tick.
  PeerConnection& connection(Peer peer);
  [[nodiscard]] PeerConnection* find(Peer peer) const {
    return by_peer_[static_cast<size_t>(peer)].get();
  }
  void set_port(Peer peer, uint16_t port) {
    shared_.setup.endpoints[static_cast<size_t>(peer)].port = port;
  }

  bool has_room(Peer to);
  bool congested(Peer to);
  Buffer take_buffer(size_t length) { return shared_.buffers.take(length); }
  void post(Peer to, const Header& header, const Buffer& payload, uint32_t length);
  void flush();
  // Delivers the frames that have arrived. Without `poll_all`, it may check for new connections
  // only at intervals.
  bool poll(FrameHandler& handler, bool poll_all);
  void release(Lease lease);
  void tick(double elapsed);
  void leave(PeerState how, std::string_view exit_reason);

  [[nodiscard]] bool busy() const;
  [[nodiscard]] bool evicted() const { return shared_.evicted; }
  // A descriptor that is readable when there is something to poll.
  [[nodiscard]] int descriptor() const { return shared_.poller.descriptor(); }

 private:
  bool serve(PeerConnection& connection, int descriptor, FrameHandler& handler);
  bool serve_unauthenticated(int descriptor);
  bool accept(int listener);

  SharedState shared_;
  std::vector<Descriptor> listeners_;
  // Accepted connections that are not authenticated yet, oldest first.
  std::deque<std::unique_ptr<Handshake>> pending_handshakes_;
  std::vector<std::unique_ptr<PeerConnection>> by_peer_;
  std::vector<PeerConnection*> connections_;
  std::vector<PeerConnection*> to_write_;
  std::vector<Buffer> leased_;  // indexed by lease minus one
  std::vector<Lease> free_leases_;
  unsigned polls_ = 0;
  bool leaving_ = false;
};

}  // namespace ringway::tcp
