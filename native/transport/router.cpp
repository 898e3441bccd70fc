#include "transport/router.hpp"

#include <utility>

#include "kernels/kernels.hpp"

namespace ringway {
namespace {

std::vector<Peer> local_indices_of(const std::vector<Peer>& local_peers, const Config& config) {
  std::vector<Peer> indices(static_cast<size_t>(config.peers), -1);
  Peer local_index = 0;
  for (const Peer peer : local_peers) indices.at(static_cast<size_t>(peer)) = local_index++;
  return indices;
}

// The config for ShmTransport, whose peers are only the ranks of this host.
Config local_config(Config config, Peer local_index, size_t count) {
  config.self = local_index;
  config.peers = static_cast<int>(count);
  return config;
}

// Translates the senders of frames from ShmTransport's local indices to peers.
class LocalIndexAdapter final : public FrameHandler {
 public:
  LocalIndexAdapter(FrameHandler& handler, const std::vector<Peer>& peers)
      : handler_(handler), peers_(peers) {}
  void on_frame(Peer from, const Header& header, Payload payload) override {
    handler_.on_frame(peers_[static_cast<size_t>(from)], header, payload);
  }

 private:
  FrameHandler& handler_;
  const std::vector<Peer>& peers_;
};

}  // namespace

Router::Router(const Config& config, tcp::Setup setup, const std::vector<Peer>& local_peers,
               int shared_memory)
    : self_(config.self),
      only_tcp_(setup.only_tcp),
      local_peers_(local_peers),
      local_indices_(local_indices_of(local_peers, config)),
      shm_(shared_memory, local_config(config, local_index(config.self), local_peers.size())),
      tcp_(config, std::move(setup)) {
  background_poller_.watch(tcp_.descriptor(), tcp::Poller::kNobody, 0, false);
}

bool Router::connected(Peer peer) const { return is_local(peer) || tcp_.find(peer) != nullptr; }

void Router::connect(Peer peer) {
  if (!connected(peer)) tcp_.connection(peer).tick(0);
}

std::vector<Path> Router::paths(Peer peer) const {
  const tcp::PeerConnection* const connection = tcp_.find(peer);
  return connection != nullptr ? connection->paths() : std::vector<Path>{};
}

std::byte* Router::reserve(std::span<const Peer> to, size_t length) {
  local_targets_.clear();
  for (const Peer peer : to) {
    if (is_local(peer)) {
      local_targets_.push_back(local_index(peer));
    } else if (!tcp_.has_room(peer)) {
      return nullptr;
    }
  }
  std::byte* const shared = local_targets_.empty() ? nullptr : shm_.reserve(local_targets_, length);
  if (local_targets_.size() == to.size() || (shared == nullptr && !local_targets_.empty()))
    return shared;
  payload_.reset();  // first, so that the pool can reuse this buffer
  payload_ = tcp_.take_buffer(length);
  length_ = static_cast<uint32_t>(length);
  to_copy_ = shared;
  return shared != nullptr ? shared : payload_.get();
}

std::byte* Router::reserve_in_place(Peer to, const Payload& payload) {
  return is_local(to) ? shm_.reserve_in_place(local_index(to), payload) : nullptr;
}

void Router::fill(std::byte* room, const std::byte* data, size_t length) {
  const bool only_local = room != payload_.get() && to_copy_ == nullptr;
  return only_local ? shm_.fill(room, data, length) : copy_bytes(room, data, length);
}

void Router::post(Peer to, const Header& header) {
  // Copy the payload for the remote peers before any post, because a posted slot belongs to its
  // reader.
  if (to_copy_ != nullptr) copy_bytes(payload_.get(), std::exchange(to_copy_, nullptr), length_);
  return is_local(to) ? shm_.post(local_index(to), header)
                      : tcp_.post(to, header, payload_, length_);
}

bool Router::congested(Peer to) {
  return is_local(to) ? shm_.congested(local_index(to)) : tcp_.congested(to);
}

void Router::flush() {
  shm_.flush();
  tcp_.flush();
}

bool Router::poll(FrameHandler& handler) {
  LocalIndexAdapter adapter(handler, local_peers_);
  const bool moved = shm_.poll(adapter);
  const bool poll_all = poll_all_.load(std::memory_order_relaxed);
  if (poll_all) poll_all_.store(false, std::memory_order_relaxed);
  return tcp_.poll(handler, poll_all) || moved;
}

void Router::release(Peer from, Lease lease) {
  return is_local(from) ? shm_.release(local_index(from), lease) : tcp_.release(lease);
}

bool Router::read(Peer from, const RemoteBuffer& remote_buffer, size_t offset,
                  std::span<std::byte> into) {
  return is_local(from) && shm_.read(local_index(from), remote_buffer, offset, into);
}

void Router::tick(double elapsed) {
  tcp_.tick(elapsed);
  poll_all_.store(true, std::memory_order_relaxed);
}

void Router::arm_wakeup(Waiter who) {
  shm_.arm_wakeup(who);
  const bool armed = who == Waiter::kBackground;
  if (std::exchange(background_armed_, armed) != armed) {
    background_poller_.watch(tcp_.descriptor(), tcp::Poller::kNobody, armed ? uint32_t{EPOLLIN} : 0,
                             true);
  }
}

void Router::sleep(Waiter who, std::chrono::nanoseconds limit) {
  shm_.sleep(who, limit,
             who == Waiter::kCaller ? tcp_.descriptor() : background_poller_.descriptor());
  poll_all_.store(true, std::memory_order_relaxed);
}

void Router::leave(PeerState how, std::string_view exit_reason) {
  shm_.leave(how, exit_reason);
  tcp_.leave(how, exit_reason);
}

PeerState Router::state(Peer peer) {
  const PeerState shm_state =
      shares_memory(peer) ? shm_.state(local_index(peer)) : PeerState::kAlive;
  // A remote peer that exits says so over TCP, after its last frames. So only a crash or a fence
  // counts from shared memory.
  if (is_local(peer) || shm_state == PeerState::kCrashed || shm_state == PeerState::kFenced)
    return shm_state;
  return connected(peer) ? tcp_.connection(peer).state : PeerState::kAlive;
}

uint64_t Router::heartbeat_count(Peer peer) {
  if (is_local(peer)) return shm_.heartbeat_count(local_index(peer));
  return connected(peer) ? tcp_.connection(peer).heartbeat_count : 0;
}

std::string Router::exit_reason(Peer peer) {
  return is_local(peer) ? shm_.exit_reason(local_index(peer)) : tcp_.connection(peer).exit_reason;
}

void Router::fence(Peer peer) {
  if (shares_memory(peer)) shm_.fence(local_index(peer));
  if (is_local(peer)) return;
  PeerState& state = tcp_.connection(peer).state;
  if (state == PeerState::kAlive) state = PeerState::kFenced;
}

void Router::forget(Peer peer) {
  return is_local(peer) ? shm_.forget(local_index(peer)) : tcp_.connection(peer).close();
}

}  // namespace ringway
