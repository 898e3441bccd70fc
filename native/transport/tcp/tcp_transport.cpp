#include "transport/tcp/tcp_transport.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

namespace ringway::tcp {
namespace {

// Limits on the unacknowledged bytes to one peer. A peer may always have kMinWindow, and up to
// kMaxWindow while the total of all peers fits in a pool.
constexpr size_t kMinWindow = size_t{512} << 10U;
constexpr size_t kMaxWindow = size_t{4} << 20U;
// Frames of this size are written at once, while they are in the cache. Smaller ones wait for
// `flush`, to share a system call.
constexpr uint32_t kWriteAtOnce = 8U << 10U;
// With this few rails, trying to read each is faster than calling epoll and then reading.
constexpr size_t kMaxDirectReadRails = 2;
constexpr unsigned kPollsPerEpoll = 32;
constexpr size_t kMaxPendingHandshakes = 128;

}  // namespace

TcpTransport::TcpTransport(const Config& config, Setup setup)
    : shared_{config, std::move(setup), {}, BufferPool(config.pool_size() / 2)},
      by_peer_(static_cast<size_t>(config.peers)) {
  for (const auto& candidates : shared_.setup.routes) shared_.links.emplace_back(candidates.size());
  for (const int given : shared_.setup.listeners) {
    Descriptor own = Descriptor::from([&] { return fcntl(given, F_DUPFD_CLOEXEC, 0); });
    if (!own) throw std::system_error(errno, std::generic_category(), "dup");
    fcntl(own.number(), F_SETFL, O_NONBLOCK);
    shared_.poller.watch(own.number(), Poller::kNobody, EPOLLIN, false);
    listeners_.push_back(std::move(own));
  }
}

PeerConnection& TcpTransport::connection(Peer peer) {
  std::unique_ptr<PeerConnection>& connection = by_peer_[static_cast<size_t>(peer)];
  if (!connection) {
    connection = std::make_unique<PeerConnection>(shared_, peer);
    connections_.push_back(connection.get());
  }
  return *connection;
}

bool TcpTransport::has_room(Peer to) {
  const SendWindow& send_window = connection(to).send_window();
  if (send_window.frames() + 1 >= kWindowFrames) return false;  // the last is for kExit
  if (send_window.bytes() < kMinWindow) return true;
  size_t total = 0;
  for (const PeerConnection* const any : connections_) total += any->send_window().bytes();
  return send_window.bytes() < kMaxWindow && total < shared_.config.pool_size();
}

bool TcpTransport::congested(Peer to) {
  const PeerConnection& conn = connection(to);
  return conn.has_queue() || conn.send_window().bytes() >= kMaxWindow / 2;
}

void TcpTransport::post(Peer to, const Header& header, const Buffer& payload, uint32_t length) {
  PeerConnection& conn = connection(to);
  conn.send(Fragment::Type::kFrame, header, payload, length);
  if (length >= kWriteAtOnce) {
    conn.write();
  } else if (!std::exchange(conn.scheduled, true)) {
    to_write_.push_back(&conn);
  }
}

void TcpTransport::flush() {
  for (PeerConnection* const connection : to_write_) {
    connection->scheduled = false;
    connection->write();
  }
  to_write_.clear();
}

bool TcpTransport::poll(FrameHandler& handler, bool poll_all) {
  bool moved = false;
  const bool few = connections_.size() <= kMaxDirectReadRails &&
                   std::ranges::all_of(connections_, [&](const PeerConnection* connection) {
                     return !connection->has_handshake() &&
                            connection->rails_up() * connections_.size() <= kMaxDirectReadRails;
                   });
  if (few && !poll_all && pending_handshakes_.empty() && ++polls_ % kPollsPerEpoll != 0) {
    // Loop by index, since the handler may send to a new peer and so add a connection.
    for (size_t index = 0; index < connections_.size(); ++index)
      moved |= serve(*connections_[index], -1, handler);
    return moved;
  }
  for (const auto& [owner, descriptor] : shared_.poller.ready()) {
    moved |= owner == Poller::kNobody ? serve_unauthenticated(descriptor)
                                      : serve(connection(owner), descriptor, handler);
  }
  return moved;
}

bool TcpTransport::serve(PeerConnection& connection, int descriptor, FrameHandler& handler) {
  if (!connection.serve(descriptor)) return false;
  while (std::optional<ReceiveWindow::Frame> frame = connection.take()) {
    if (free_leases_.empty()) {
      leased_.emplace_back();
      free_leases_.push_back(static_cast<Lease>(leased_.size()));
    }
    const Payload payload{frame->payload.get(), frame->length, free_leases_.back()};
    free_leases_.pop_back();
    leased_[payload.lease - 1] = std::move(frame->payload);
    handler.on_frame(connection.peer, frame->header, payload);
  }
  connection.acknowledge_if_due();
  return true;
}

void TcpTransport::release(Lease lease) {
  leased_[lease - 1].reset();
  free_leases_.push_back(lease);
}

bool TcpTransport::serve_unauthenticated(int descriptor) {
  if (std::ranges::count(listeners_, descriptor, &Descriptor::number) > 0)
    return accept(descriptor);
  const auto found = std::ranges::find(pending_handshakes_, descriptor,
                                       [](const auto& one) { return one->socket->number(); });
  if (found == pending_handshakes_.end()) return false;
  const Handshake::State state = (*found)->advance();
  if (state == Handshake::State::kUnderWay) return true;
  std::unique_ptr<Handshake> handshake = std::move(*found);
  pending_handshakes_.erase(found);
  const Hello& who = handshake->theirs();
  const Config& config = shared_.config;
  if (state == Handshake::State::kAuthenticated && who.to == config.self && who.from >= 0 &&
      who.from < config.peers) {
    connection(who.from).adopt(std::move(handshake));
  }
  return true;
}

bool TcpTransport::accept(int listener) {
  Descriptor accepted = Descriptor::from(
      [&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  // When full, drop the oldest handshake. A real peer answers quickly, so the oldest is the least
  // likely to be one.
  const bool full =
      accepted ? pending_handshakes_.size() >= kMaxPendingHandshakes : errno == EMFILE;
  if (full && !pending_handshakes_.empty()) pending_handshakes_.pop_front();
  if (!accepted) return false;
  pending_handshakes_.push_back(std::make_unique<Handshake>(
      std::make_unique<Socket>(shared_.poller, std::move(accepted)), shared_.setup.key));
  return true;
}

void TcpTransport::tick(double elapsed) {
  bool congested = false;
  for (std::vector<LinkState>& route : shared_.links) {
    for (LinkState& link : route) {
      link.tick(elapsed);
      link.dials = 0;
      congested |= link.congested();
    }
  }
  // The link of a connection is not known until it is authenticated.
  std::erase_if(pending_handshakes_,
                [&](const auto& handshake) { return handshake->overdue(elapsed, 0, congested); });
  for (PeerConnection* const connection : connections_) connection->count_dials();
  for (PeerConnection* const connection : connections_) connection->tick(elapsed);
}

void TcpTransport::leave(PeerState how, std::string_view exit_reason) {
  leaving_ = true;
  const Buffer reason = take_buffer(exit_reason.size());
  exit_reason.copy(reinterpret_cast<char*>(reason.get()), exit_reason.size());
  for (PeerConnection* const connection : connections_) {
    connection->send(Fragment::Type::kExit, {.number = static_cast<uint32_t>(how)}, reason,
                     static_cast<uint32_t>(exit_reason.size()));
    connection->write();
  }
}

bool TcpTransport::busy() const {
  if (leaving_) {
    return !shared_.evicted &&
           std::ranges::any_of(connections_, [](const PeerConnection* connection) {
             return connection->state == PeerState::kAlive &&
                    connection->send_window().frames() > 0;
           });
  }
  return !pending_handshakes_.empty() ||
         std::ranges::any_of(connections_, [](const PeerConnection* connection) {
           return connection->has_handshake() || connection->has_queue();
         });
}

}  // namespace ringway::tcp
