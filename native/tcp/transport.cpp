#include "tcp/transport.hpp"

#include <utility>

#include "kernels/kernels.hpp"

namespace ringway::tcp {
namespace {

std::vector<Peer> seats_of(const std::vector<Peer>& neighbours, const Config& config) {
  std::vector<Peer> seats(static_cast<size_t>(config.peers), -1);
  Peer seat = 0;
  for (const Peer peer : neighbours) seats.at(static_cast<size_t>(peer)) = seat++;
  return seats;
}

Config among(Config config, Peer seat, size_t seats) {
  config.self = seat;
  config.peers = static_cast<int>(seats);
  return config;
}

// Shared memory knows its peers by their seats.
class FromSeats final : public Sink {
 public:
  FromSeats(Sink& sink, const std::vector<Peer>& peers) : sink_(sink), peers_(peers) {}
  void on_frame(Peer from, const Header& header, Payload payload) override {
    sink_.on_frame(peers_[static_cast<size_t>(from)], header, payload);
  }

 private:
  Sink& sink_;
  const std::vector<Peer>& peers_;
};

}  // namespace

Network::Network(const Config& config, Setup setup, const std::vector<Peer>& neighbours,
                 int shared_memory)
    : self_(config.self),
      only_tcp_(setup.only_tcp),
      neighbours_(neighbours),
      seats_(seats_of(neighbours, config)),
      near_(shared_memory, among(config, seat(config.self), neighbours.size())),
      far_(config, std::move(setup)) {
  gate_.watch(far_.descriptor(), Poller::kNobody, 0, false);
}

bool Network::in_touch(Peer peer) const { return is_near(peer) || far_.find(peer) != nullptr; }

void Network::touch(Peer peer) {
  if (!in_touch(peer)) far_.link(peer).tick(0);
}

std::vector<Path> Network::paths(Peer peer) const {
  const Link* const link = far_.find(peer);
  return link != nullptr ? link->paths() : std::vector<Path>{};
}

std::byte* Network::reserve(std::span<const Peer> to, size_t length) {
  to_seats_.clear();
  for (const Peer peer : to) {
    if (is_near(peer)) {
      to_seats_.push_back(seat(peer));
    } else if (!far_.has_room(peer)) {
      return nullptr;
    }
  }
  std::byte* const shared = to_seats_.empty() ? nullptr : near_.reserve(to_seats_, length);
  if (to_seats_.size() == to.size() || (shared == nullptr && !to_seats_.empty())) return shared;
  payload_.reset();  // first, so that it can be the one that is taken
  payload_ = far_.take_buffer(length);
  length_ = static_cast<uint32_t>(length);
  to_copy_ = shared;
  return shared != nullptr ? shared : payload_.get();
}

std::byte* Network::reserve_in_place(Peer to, const Payload& payload) {
  return is_near(to) ? near_.reserve_in_place(seat(to), payload) : nullptr;
}

void Network::fill(std::byte* room, const std::byte* data, size_t length) {
  const bool only_near = room != payload_.get() && to_copy_ == nullptr;
  return only_near ? near_.fill(room, data, length) : copy_bytes(room, data, length);
}

void Network::post(Peer to, const Header& header) {
  // Before any post: a slot is its reader's from then on.
  if (to_copy_ != nullptr) copy_bytes(payload_.get(), std::exchange(to_copy_, nullptr), length_);
  return is_near(to) ? near_.post(seat(to), header) : far_.post(to, header, payload_, length_);
}

bool Network::congested(Peer to) {
  return is_near(to) ? near_.congested(seat(to)) : far_.congested(to);
}

void Network::flush() {
  near_.flush();
  far_.flush();
}

bool Network::poll(Sink& sink) {
  FromSeats from_seats(sink, neighbours_);
  const bool moved = near_.poll(from_seats);
  const bool thorough = look_thoroughly_.load(std::memory_order_relaxed);
  if (thorough) look_thoroughly_.store(false, std::memory_order_relaxed);
  return far_.poll(sink, thorough) || moved;
}

void Network::release(Peer from, Lease lease) {
  return is_near(from) ? near_.release(seat(from), lease) : far_.release(lease);
}

bool Network::read(Peer from, const Loan& loan, size_t offset, std::span<std::byte> into) {
  return is_near(from) && near_.read(seat(from), loan, offset, into);
}

void Network::tick(double elapsed) {
  far_.tick(elapsed);
  look_thoroughly_.store(true, std::memory_order_relaxed);
}

void Network::declare(Sleeper who) {
  near_.declare(who);
  const bool open = who == Sleeper::kBackground;
  if (std::exchange(gate_open_, open) != open) {
    gate_.watch(far_.descriptor(), Poller::kNobody, open ? uint32_t{EPOLLIN} : 0, true);
  }
}

void Network::sleep(Sleeper who, std::chrono::nanoseconds limit) {
  near_.sleep(who, limit, who == Sleeper::kCaller ? far_.descriptor() : gate_.descriptor());
  look_thoroughly_.store(true, std::memory_order_relaxed);
}

void Network::leave(Presence how, std::string_view last_words) {
  near_.leave(how, last_words);
  far_.leave(how, last_words);
}

Presence Network::presence(Peer peer) {
  const Presence seated = shares_memory(peer) ? near_.presence(seat(peer)) : Presence::kHere;
  // One that leaves in good order says so on its link, after its last frames.
  if (is_near(peer) || seated == Presence::kCrashed || seated == Presence::kFenced) return seated;
  return in_touch(peer) ? far_.link(peer).presence : Presence::kHere;
}

uint64_t Network::pulse(Peer peer) {
  if (is_near(peer)) return near_.pulse(seat(peer));
  return in_touch(peer) ? far_.link(peer).pulse : 0;
}

std::string Network::last_words(Peer peer) {
  return is_near(peer) ? near_.last_words(seat(peer)) : far_.link(peer).last_words;
}

void Network::fence(Peer peer) {
  if (shares_memory(peer)) near_.fence(seat(peer));
  if (is_near(peer)) return;
  Presence& presence = far_.link(peer).presence;
  if (presence == Presence::kHere) presence = Presence::kFenced;
}

void Network::forget(Peer peer) {
  return is_near(peer) ? near_.forget(seat(peer)) : far_.link(peer).close();
}

}  // namespace ringway::tcp
