#include "tcp/rails.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

namespace ringway::tcp {
namespace {

// Unacknowledged bytes: a peer may always have the first, and up to the second within the budget.
constexpr size_t kLeastWindow = size_t{512} << 10U;
constexpr size_t kWindow = size_t{4} << 20U;
// Larger frames are written at once, while they are in the cache. Others wait to share a write.
constexpr uint32_t kWriteAtOnce = 8U << 10U;
// With so few rails, trying to read them is quicker than asking which is ready and then reading.
constexpr size_t kRailsReadBlindly = 2;
constexpr unsigned kPollsPerLook = 32;
constexpr size_t kMostStrangers = 128;

}  // namespace

Rails::Rails(const Config& config, Setup setup)
    : commons_{config, std::move(setup), {}, Buffers(config.share() / 2)},
      by_peer_(static_cast<size_t>(config.peers)) {
  for (const int given : commons_.setup.listeners) {
    Descriptor own = Descriptor::from([&] { return fcntl(given, F_DUPFD_CLOEXEC, 0); });
    if (!own) throw std::system_error(errno, std::generic_category(), "dup");
    fcntl(own.number(), F_SETFL, O_NONBLOCK);
    commons_.poller.watch(own.number(), Poller::kNobody, EPOLLIN, false);
    listeners_.push_back(std::move(own));
  }
}

Link& Rails::link(Peer peer) {
  std::unique_ptr<Link>& link = by_peer_[static_cast<size_t>(peer)];
  if (!link) {
    link = std::make_unique<Link>(commons_, peer);
    links_.push_back(link.get());
  }
  return *link;
}

bool Rails::has_room(Peer to) {
  const Outgoing& outgoing = link(to).outgoing();
  if (outgoing.frames() + 1 >= kWindowFrames) return false;  // the last is kept for the bye
  if (outgoing.bytes() < kLeastWindow) return true;
  size_t total = 0;
  for (const Link* const any : links_) total += any->outgoing().bytes();
  return outgoing.bytes() < kWindow && total < commons_.config.share();
}

bool Rails::congested(Peer to) {
  const Link& with = link(to);
  return with.has_queue() || with.outgoing().bytes() >= kWindow / 2;
}

void Rails::post(Peer to, const Header& header, const Buffer& payload, uint32_t length) {
  Link& with = link(to);
  with.send(Piece::Type::kFrame, header, payload, length);
  if (length >= kWriteAtOnce) {
    with.write();
  } else if (!std::exchange(with.listed, true)) {
    to_write_.push_back(&with);
  }
}

void Rails::flush() {
  for (Link* const link : to_write_) {
    link->listed = false;
    link->write();
  }
  to_write_.clear();
}

bool Rails::poll(Sink& sink, bool thorough) {
  bool moved = false;
  const bool few =
      links_.size() <= kRailsReadBlindly && std::ranges::all_of(links_, [&](const Link* link) {
        return !link->shaking_hands() && link->rails_up() * links_.size() <= kRailsReadBlindly;
      });
  if (few && !thorough && strangers_.empty() && ++polls_ % kPollsPerLook != 0) {
    // By index, since the sink may send to a new peer.
    for (size_t index = 0; index < links_.size(); ++index) moved |= serve(*links_[index], -1, sink);
    return moved;
  }
  for (const auto& [owner, descriptor] : commons_.poller.ready()) {
    moved |= owner == Poller::kNobody ? serve_stranger(descriptor)
                                      : serve(link(owner), descriptor, sink);
  }
  return moved;
}

bool Rails::serve(Link& link, int descriptor, Sink& sink) {
  if (!link.serve(descriptor)) return false;
  while (std::optional<Incoming::Frame> frame = link.take()) {
    if (free_leases_.empty()) {
      leased_.emplace_back();
      free_leases_.push_back(static_cast<Lease>(leased_.size()));
    }
    const Payload payload{frame->payload.get(), frame->length, free_leases_.back()};
    free_leases_.pop_back();
    leased_[payload.lease - 1] = std::move(frame->payload);
    sink.on_frame(link.peer, frame->header, payload);
  }
  link.acknowledge_if_due();
  return true;
}

void Rails::release(Lease lease) {
  leased_[lease - 1].reset();
  free_leases_.push_back(lease);
}

bool Rails::serve_stranger(int descriptor) {
  if (std::ranges::count(listeners_, descriptor, &Descriptor::number) > 0)
    return accept(descriptor);
  const auto found = std::ranges::find(strangers_, descriptor,
                                       [](const auto& one) { return one->socket->number(); });
  if (found == strangers_.end()) return false;
  const Handshake::State state = (*found)->advance();
  if (state == Handshake::State::kUnderWay) return true;
  std::unique_ptr<Handshake> handshake = std::move(*found);
  strangers_.erase(found);
  const Introduction& who = handshake->theirs();
  const Config& config = commons_.config;
  if (state == Handshake::State::kIntroduced && who.to == config.self && who.from >= 0 &&
      who.from < config.peers) {
    link(who.from).adopt(std::move(handshake));
  }
  return true;
}

bool Rails::accept(int listener) {
  Descriptor accepted = Descriptor::from(
      [&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  // A peer answers within moments, so the one who has been silent longest is the least likely.
  const bool crowded = accepted ? strangers_.size() >= kMostStrangers : errno == EMFILE;
  if (crowded && !strangers_.empty()) strangers_.pop_front();
  if (!accepted) return false;
  strangers_.push_back(std::make_unique<Handshake>(
      std::make_unique<Socket>(commons_.poller, std::move(accepted)), commons_.setup.key));
  return true;
}

void Rails::tick(double elapsed) {
  std::erase_if(strangers_, [&](const auto& stranger) { return stranger->overdue(elapsed, 0); });
  for (Link* const link : links_) link->tick(elapsed);
}

void Rails::leave(Presence how, std::string_view last_words) {
  leaving_ = true;
  const Buffer words = take_buffer(last_words.size());
  last_words.copy(reinterpret_cast<char*>(words.get()), last_words.size());
  for (Link* const link : links_) {
    link->send(Piece::Type::kBye, {.number = static_cast<uint32_t>(how)}, words,
               static_cast<uint32_t>(last_words.size()));
    link->write();
  }
}

bool Rails::busy() const {
  if (leaving_) {
    return !commons_.evicted && std::ranges::any_of(links_, [](const Link* link) {
      return link->presence == Presence::kHere && link->outgoing().frames() > 0;
    });
  }
  return !strangers_.empty() || std::ranges::any_of(links_, [](const Link* link) {
    return link->shaking_hands() || link->has_queue();
  });
}

}  // namespace ringway::tcp
