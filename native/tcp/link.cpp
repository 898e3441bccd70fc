#include "tcp/link.hpp"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <system_error>
#include <utility>

namespace ringway::tcp {
namespace {

// All in seconds.
constexpr double kBeatInterval = 0.2;
// A rail on which not even a beat comes is dropped and dialled anew. Closing it loses nothing, and
// a new connection does not sit out TCP's ever longer pauses when the link returns.
constexpr double kCutAfter = 1.25;
constexpr double kConnectLimit = 2.5;
constexpr double kReconnectLimit = 0.5;
// Dialling again takes up to this long, which must not count toward heartbeat_timeout.
constexpr double kReconnectSlack = 1.0;
// How long a better candidate may keep a worse one from being tried.
constexpr double kHeadStart = 0.5;
constexpr double kFirstRest = 0.1;
constexpr double kLongestRest = 30;
constexpr double kUnreachableAfter = 8;

// Smaller frames are not worth a system call on each rail.
constexpr uint32_t kSpreadFrom = 16U << 10U;
// A rail that ran dry while another was busy may be faster than we think.
constexpr double kBenefitOfDoubt = 1.02;
// One stall can make a rail seem a thousand times slower than it is. So below this share of the
// fastest rail's speed, an idle one gains much sooner.
constexpr double kWrittenOff = 0.125;
constexpr double kSecondChance = 1.25;
// With no frame going back to carry it, an acknowledgement is sent after this much.
constexpr size_t kAcknowledgeAfter = size_t{256} << 10U;
constexpr size_t kBytesPerFrame = kAcknowledgeAfter / (kWindowFrames / 4);

}  // namespace

Link::Link(Commons& commons, Peer peer)
    : peer(peer),
      commons_(commons),
      outgoing_(commons.setup.first_sequence.value_or(static_cast<uint32_t>(random_bits()[0]))) {
  const Endpoint& endpoint = commons.setup.endpoints[static_cast<size_t>(peer)];
  for (const Candidate& candidate : commons.setup.routes[endpoint.route]) {
    tracks_.push_back({.candidate = candidate, .next_rest = kFirstRest});
  }
}

// Frames

void Link::send(Piece::Type type, const Header& header, const Buffer& payload, uint32_t length) {
  if (closed_) return;
  Piece piece{.sequence = outgoing_.number_frame(),
              .frame_length = length,
              .length = length,
              .type = type,
              .header = header};
  if (up_.size() < 2 || length < kSpreadFrom) {
    Outgoing::Part& whole = outgoing_.keep({piece, payload});
    return up_.empty() ? dial_eligible() : dispatch(whole, up_[0]);
  }
  const std::vector<uint32_t> lengths = divide(length, measure_rails());
  for (size_t rail = 0; rail < up_.size(); ++rail) {
    if (lengths[rail] == 0) continue;
    piece.length = lengths[rail];
    dispatch(outgoing_.keep({piece, payload}), up_[rail]);
    piece.offset += piece.length;
    ++piece.index;
  }
}

std::vector<Load> Link::measure_rails() {
  const auto now = std::chrono::steady_clock::now();
  std::vector<Rail*> rails;
  for (const size_t index : up_) rails.emplace_back(tracks_[index].rail.get())->measure(now);
  const bool any_busy = std::ranges::any_of(rails, &Rail::busy);
  const double fastest = std::ranges::max(rails, {}, &Rail::speed)->speed;
  std::vector<Load> loads;
  for (Rail* const rail : rails) {
    if (any_busy && !rail->busy()) {
      const double raise = rail->speed < fastest * kWrittenOff ? kSecondChance : kBenefitOfDoubt;
      rail->speed = std::min(rail->speed * raise, 2 * fastest);
    }
    loads.push_back({rail->speed, static_cast<double>(rail->backlog)});
  }
  return loads;
}

uint32_t Link::acknowledge() {
  unacknowledged_ = 0;
  return incoming_ ? incoming_->next() : 0;
}

void Link::dispatch(Outgoing::Part& part, size_t index) {
  part.rail = static_cast<int>(index);
  part.piece.acknowledged = acknowledge();
  tracks_[index].rail->queue(part.piece, part.payload);
}

void Link::dispatch_stranded() {
  if (up_.empty()) return;
  for (Outgoing::Part& part : outgoing_.parts) {
    if (part.rail == Outgoing::kNoRail) dispatch(part, up_[0]);
  }
  tracks_[up_[0]].rail->write();  // the poller reports when it can take the rest
}

void Link::beat(Rail& rail) {
  rail.queue({.acknowledged = acknowledge()}, nullptr);
  rail.write();
}

bool Link::write() {
  bool moved = false;
  for (const size_t index : up_) moved |= tracks_[index].rail->write();
  return moved;
}

bool Link::has_queue() const {
  return std::ranges::any_of(up_, [&](size_t index) { return tracks_[index].rail->has_queue(); });
}

bool Link::shaking_hands() const {
  return std::ranges::any_of(tracks_, [](const Track& one) { return one.dialled || one.accepted; });
}

bool Link::serve(int descriptor) {
  bool moved = false;
  bool broken = false;
  for (const size_t index : up_) {
    Rail& rail = *tracks_[index].rail;
    if (descriptor >= 0 && descriptor != rail.socket->number()) continue;
    if (rail.read()) {
      moved = true;
      unheard_ = 0;
    }
    moved |= rail.write();
    broken |= rail.broken();
  }
  if (broken) take_down_broken();
  for (size_t index = 0; descriptor >= 0 && !moved && index < tracks_.size(); ++index) {
    for (auto* const handshake : {&tracks_[index].dialled, &tracks_[index].accepted}) {
      if (!*handshake || (*handshake)->socket->number() != descriptor) continue;
      advance(index, *handshake);
      moved = true;
    }
  }
  return moved || broken;
}

std::optional<Incoming::Frame> Link::take() {
  std::optional<Incoming::Frame> frame = incoming_ ? incoming_->take() : std::nullopt;
  if (!frame) return frame;
  unacknowledged_ += frame->length + kBytesPerFrame;
  if (frame->type != Piece::Type::kBye) return frame;
  if (presence == Presence::kHere) {
    presence = frame->header.number == static_cast<uint32_t>(Presence::kLeft) ? Presence::kLeft
                                                                              : Presence::kRaised;
    last_words.assign(reinterpret_cast<const char*>(frame->payload.get()), frame->length);
  }
  unacknowledged_ = kAcknowledgeAfter;  // the peer is waiting for that, to exit
  return std::nullopt;
}

void Link::acknowledge_if_due() {
  if (unacknowledged_ >= kAcknowledgeAfter && !up_.empty()) beat(*tracks_[up_[0]].rail);
}

// Rails

void Link::tick(double elapsed) {
  if (closed_) return;
  age_ += elapsed;
  unheard_ += elapsed;
  if (incoming_ && unheard_ < kReconnectSlack) ++pulse;

  const double interval = std::min(kBeatInterval, commons_.config.heartbeat_timeout / 4);
  for (size_t index = 0; index < tracks_.size(); ++index) {
    Track& track = tracks_[index];
    track.rest -= elapsed;
    for (auto* const handshake : {&track.dialled, &track.accepted}) {
      const double limit = track.worked ? kReconnectLimit : kConnectLimit;
      if (*handshake && (*handshake)->overdue(elapsed, limit)) give_up(index, *handshake);
    }
    if (!track.rail) continue;
    Rail& rail = *track.rail;
    rail.unspoken += elapsed;
    rail.unheard += elapsed;
    if (rail.unheard > kCutAfter) {
      take_down(index, "it went silent");
    } else if (!rail.has_queue() && (rail.unspoken > interval || unacknowledged_ > 0)) {
      rail.round_trip = rail.socket->round_trip();
      beat(rail);
    }
  }
  take_down_broken();
  // The time that a small frame takes.
  std::ranges::sort(up_, {}, [&](size_t index) {
    const Rail& rail = *tracks_[index].rail;
    return std::pair(rail.round_trip + kSpreadFrom / rail.speed, index);
  });
  dial_eligible();

  if (!incoming_ && age_ > kUnreachableAfter && presence == Presence::kHere) {
    presence = Presence::kUnreachable;
    for (const Path& path : paths()) last_words += path.label + ": " + path.why + "\n";
  }
}

bool Link::collide(size_t a, size_t b) const {
  const Candidate& one = tracks_[a].candidate;
  const Candidate& other = tracks_[b].candidate;
  return one.local_interface == other.local_interface ||
         one.remote_interface == other.remote_interface;
}

Introduction Link::introduce(size_t index) const {
  return {.from = commons_.config.self,
          .to = peer,
          .candidate = static_cast<uint32_t>(index),
          .first_sequence = outgoing_.first,
          .evicts = presence == Presence::kFenced ? 1U : 0U};
}

void Link::dial_eligible() {
  if (presence != Presence::kHere || commons_.evicted) return;
  const auto young = [](const auto& handshake) {
    return handshake && handshake->age() < kHeadStart;
  };
  for (size_t index = 0; index < tracks_.size() && up_.size() < kMostPieces; ++index) {
    Track& track = tracks_[index];
    if (track.rail || track.dialled || track.accepted || track.rest > 0) continue;
    bool yields = false;
    for (size_t better = 0; better < index && !yields; ++better) {
      const Track& other = tracks_[better];
      const bool first_try = other.why.empty() && (young(other.dialled) || young(other.accepted));
      yields = collide(index, better) && (other.rail || first_try);
    }
    if (yields) continue;
    const uint16_t port = commons_.setup.endpoints[static_cast<size_t>(peer)].port;
    track.dialled = std::make_unique<Handshake>(
        std::make_unique<Socket>(commons_.poller, peer, track.candidate, port), commons_.setup.key,
        introduce(index));
    if (track.dialled->socket->error() != 0) give_up(index, track.dialled);
  }
}

void Link::adopt(std::unique_ptr<Handshake> handshake) {
  const size_t index = handshake->theirs().candidate;
  if (index >= tracks_.size()) return;
  if (presence == Presence::kFenced) return handshake->reply(introduce(index));
  // When both ends dial at once, the lower peer's connection is kept.
  Track& track = tracks_[index];
  const bool ours_wins = commons_.config.self < peer && track.dialled && track.dialled->connected();
  if (closed_ || ours_wins) return;
  track.dialled.reset();
  handshake->socket->set_owner(peer);
  handshake->reply(introduce(index));
  track.accepted = std::move(handshake);
  advance(index, track.accepted);
}

void Link::advance(size_t index, std::unique_ptr<Handshake>& handshake) {
  const Handshake::State state = handshake->advance();
  if (state == Handshake::State::kFailed) return give_up(index, handshake);
  if (state == Handshake::State::kDone) bring_up(index, *std::exchange(handshake, nullptr));
}

void Link::give_up(size_t index, std::unique_ptr<Handshake>& handshake) {
  Track& track = tracks_[index];
  commons_.evicted |= handshake->evicted();
  // This is how a crash looks, but a firewall's resets and ICMP errors look the same.
  if (handshake->socket->error() == ECONNREFUSED && track.worked && up_.empty() &&
      presence == Presence::kHere) {
    presence = Presence::kVanished;
  }
  track.why = handshake->why();
  // A dying peer's listener may outlive its rails by a moment. The next try is then refused.
  track.rest = track.worked && handshake->socket->error() == ECONNRESET ? 0 : track.next_rest;
  // What has never worked is tried ever more rarely, as long as we can do without it.
  const bool needed = track.worked || up_.empty();
  track.next_rest = needed ? kFirstRest : std::min(2 * track.next_rest, kLongestRest);
  handshake.reset();
}

void Link::bring_up(size_t index, Handshake& handshake) {
  const auto better = [&](size_t other) { return other < index && collide(index, other); };
  if (std::ranges::any_of(up_, better) || up_.size() == kMostPieces) return;
  for (const size_t other : std::vector(up_)) {
    if (collide(index, other)) take_down(other, "a better rail took its place");
  }
  if (!incoming_) incoming_.emplace(commons_.buffers, handshake.theirs().first_sequence);
  Track& track = tracks_[index];
  track.rail = std::make_unique<Rail>(std::move(handshake.socket), *incoming_, outgoing_,
                                      track.candidate.speed);
  track.worked = true;
  track.why.clear();
  up_.push_back(index);
  unheard_ = 0;
  dispatch_stranded();
}

void Link::take_down(size_t index, std::string why) {
  Track& track = tracks_[index];
  track.rail.reset();
  track.why = std::move(why);
  track.rest = 0;
  std::erase(up_, index);
  for (Outgoing::Part& part : outgoing_.parts) {
    if (std::cmp_equal(part.rail, index)) part.rail = Outgoing::kNoRail;
  }
  dispatch_stranded();
}

void Link::take_down_broken() {
  for (const size_t index : std::vector(up_)) {
    const Rail& rail = *tracks_[index].rail;
    if (!rail.broken()) continue;
    const int error = rail.socket->error();
    take_down(index, error > 0 ? std::generic_category().message(error) : "it was closed");
  }
}

void Link::close() {
  closed_ = true;
  outgoing_.drop_all();
  if (incoming_) incoming_->drop_all();  // a peer may die halfway through a frame
  up_.clear();
  for (Track& track : tracks_) {
    track.rail.reset();
    track.dialled.reset();
    track.accepted.reset();
  }
}

std::vector<Path> Link::paths() const {
  std::vector<Path> paths;
  for (const Track& track : tracks_) {
    Path& path = paths.emplace_back(Path{.label = track.candidate.label, .why = track.why});
    if (const Rail* const rail = track.rail.get()) {
      path = {path.label, true, "", rail->speed, rail->queued};
    } else if (path.why.empty()) {
      path.why = track.dialled ? track.dialled->why() : "not tried";
    }
  }
  return paths;
}

}  // namespace ringway::tcp
