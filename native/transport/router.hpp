// Router is the transport of a job on several hosts. It passes each call to ShmTransport for a
// local peer, and to TcpTransport for a remote one.
//
// ShmTransport numbers the ranks of the host from 0, so Router translates between peers and these
// local indices. Sleeping threads wait for their doorbell and the TCP sockets together.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "engine/config.hpp"
#include "transport/shm/shm_transport.hpp"
#include "transport/tcp/tcp_transport.hpp"
#include "transport/transport.hpp"

namespace ringway {

class Router final : public Transport {
 public:
  // `local_peers` are the peers of this host, this one included, in the order of their segments in
  // `shared_memory`.
  Router(const Config& config, tcp::Setup setup, const std::vector<Peer>& local_peers,
         int shared_memory);

  [[nodiscard]] bool is_local(Peer peer) const override {
    return only_tcp_ ? peer == self_ : shares_memory(peer);
  }
  [[nodiscard]] bool shares_memory(Peer peer) const override { return local_index(peer) >= 0; }
  [[nodiscard]] bool connected(Peer peer) const override;
  void connect(Peer peer) override;
  void set_port(Peer peer, uint16_t port) override { tcp_.set_port(peer, port); }
  [[nodiscard]] std::vector<Path> paths(Peer peer) const override;

  std::byte* reserve(std::span<const Peer> to, size_t length) override;
  std::byte* reserve_in_place(Peer to, const Payload& payload) override;
  void fill(std::byte* room, const std::byte* data, size_t length) override;
  void post(Peer to, const Header& header) override;
  bool congested(Peer to) override;
  void flush() override;
  [[nodiscard]] bool busy() const override { return shm_.busy() || tcp_.busy(); }
  bool poll(FrameHandler& handler) override;
  void release(Peer from, Lease lease) override;
  bool read(Peer from, const RemoteBuffer& remote_buffer, size_t offset,
            std::span<std::byte> into) override;
  void tick(double elapsed) override;

  void arm_wakeup(Waiter who) override;
  void sleep(Waiter who, std::chrono::nanoseconds limit) override;
  void wake(Waiter who) override { shm_.wake(who); }
  bool defer_progress() override { return shm_.defer_progress(); }
  void resume_progress() override { shm_.resume_progress(); }
  void demand_progress(Peer from) override {
    if (is_local(from)) shm_.demand_progress(local_index(from));
  }
  void end_demands() override { shm_.end_demands(); }

  void attach() override { shm_.attach(); }
  void heartbeat() override { shm_.heartbeat(); }
  void leave(PeerState how, std::string_view exit_reason) override;
  PeerState state(Peer peer) override;
  uint64_t heartbeat_count(Peer peer) override;
  std::string exit_reason(Peer peer) override;
  void fence(Peer peer) override;
  [[nodiscard]] bool fenced() const override { return shm_.fenced() || tcp_.evicted(); }
  void forget(Peer peer) override;

 private:
  [[nodiscard]] Peer local_index(Peer peer) const {
    return local_indices_[static_cast<size_t>(peer)];
  }

  const Peer self_;
  const bool only_tcp_;
  const std::vector<Peer> local_peers_;    // by local index
  const std::vector<Peer> local_indices_;  // by peer; -1 for one on another host
  shm::ShmTransport shm_;
  tcp::TcpTransport tcp_;

  // The background thread sleeps on this set. It reports TCP events only while the wake-up is armed
  // for that thread.
  tcp::Poller background_poller_;
  bool background_armed_ = false;
  std::atomic<bool> poll_all_{true};

  // The payload between `reserve` and `post`.
  std::vector<Peer> local_targets_;
  tcp::Buffer payload_;
  uint32_t length_ = 0;
  const std::byte* to_copy_ = nullptr;  // in shared memory, if it goes to remote peers too
};

}  // namespace ringway
