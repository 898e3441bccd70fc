#include "engine/roster.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace ringway {
namespace {

constexpr size_t kMostLastWords = 8192;

// A group is told of one cause, the first here: a rank that raised may only have heard of a crash.
constexpr std::array<std::pair<Presence, Cause>, 6> kCauses = {{
    {Presence::kCrashed, Cause::kCrashed},
    {Presence::kVanished, Cause::kCrashed},
    {Presence::kFenced, Cause::kSilent},
    {Presence::kUnreachable, Cause::kUnreachable},
    {Presence::kRaised, Cause::kRaised},
    {Presence::kLeft, Cause::kLeft},
}};

}  // namespace

Roster::Roster(Transport& transport, Outbox& outbox, const Config& config)
    : transport_(transport),
      outbox_(outbox),
      config_(config),
      vitals_(static_cast<size_t>(config.peers)) {
  // A replacement does not know yet who is still there.
  const Peer first_spare = config.peers - config.spares;
  for (Peer peer = config.self < first_spare ? first_spare : 0; peer < config.peers; ++peer) {
    vitals(peer).vacant = true;
  }
}

std::vector<Peer> Roster::look(double elapsed) {
  elapsed = std::min(elapsed, config_.heartbeat_timeout / 4);
  std::vector<Peer> gone;
  bool has_next = leaving;
  for (Peer step = 1; step < config_.peers; ++step) {
    const Peer peer = (config_.self + step) % config_.peers;
    if (!vitals(peer).watched()) continue;
    if (has_gone(peer, elapsed)) {
      gone.push_back(peer);
    } else if (!transport_.is_near(peer) && !std::exchange(has_next, true)) {
      transport_.touch(peer);
    }
  }
  for (const Peer peer : gone) announce(peer);
  return gone;
}

bool Roster::has_gone(Peer peer, double elapsed) {
  Vitals& its = vitals(peer);
  const uint64_t pulse = transport_.pulse(peer);
  // With no pulse yet it is still starting, or not connected.
  its.silence = pulse == its.pulse && pulse != 0 ? its.silence + elapsed : 0;
  its.pulse = pulse;
  if (its.silence > config_.heartbeat_timeout || its.rumour == Presence::kFenced) {
    transport_.fence(peer);
  }
  its.presence = transport_.presence(peer);
  if (its.presence != Presence::kHere) {
    if (its.rumour == Presence::kHere) its.last_words = transport_.last_words(peer);
    its.last_words.resize(std::min(its.last_words.size(), kMostLastWords));
  }
  // Of a far peer, one who was nearer to it knows best.
  if (its.rumour != Presence::kHere && its.presence != Presence::kLeft &&
      !transport_.is_near(peer)) {
    its.presence = its.rumour;
  }
  return its.presence != Presence::kHere;
}

void Roster::announce(Peer peer) {
  const Vitals& its = vitals(peer);
  if (leaving || its.presence == Presence::kLeft || its.presence == Presence::kUnreachable) return;
  const Header obituary{.number = static_cast<uint32_t>(peer),
                        .type = FrameType::kObituary,
                        .lane = static_cast<uint8_t>(its.presence)};
  for (Peer other = 0; other < config_.peers; ++other) {
    const bool sees_it = transport_.is_near(other) && transport_.is_near(peer);
    if (other != config_.self && !sees_it && vitals(other).watched() &&
        transport_.in_touch(other)) {
      outbox_.send(other, obituary, std::as_bytes(std::span(its.last_words)));
    }
  }
}

void Roster::on_obituary(Peer from, const Header& header, Payload payload) {
  Vitals& its = vitals_.at(header.number);
  if (its.presence != Presence::kHere) return;
  const auto how = static_cast<Presence>(header.lane);
  if (how == Presence::kFenced && !credible(from)) return;
  its.rumour = how;
  its.last_words.assign(reinterpret_cast<const char*>(payload.data), payload.length);
}

void Roster::drop(Peer peer) {
  Vitals& its = vitals(peer);
  if (its.rumour == Presence::kHere) its.rumour = Presence::kFenced;
}

News Roster::departure(Peer peer) {
  const Vitals& its = vitals(peer);
  const bool marked = its.presence == Presence::kFenced && transport_.is_near(peer);
  const bool ended = its.presence == Presence::kLeft || its.presence == Presence::kRaised ||
                     its.presence == Presence::kCrashed;
  return {peer, its.presence, its.last_words, marked || ended, transport_.grace(peer)};
}

void Roster::note_departures(Context& context) const {
  const auto of = [&](int rank) -> const Vitals& {
    return vitals_[static_cast<size_t>(context.member(rank).peer)];
  };
  for (const auto& [how, cause] : kCauses) {
    std::vector<int32_t> ranks;
    for (int rank = 0; rank < context.size(); ++rank) {
      const bool in_order = how == Presence::kLeft && context.member(rank).left;
      if (of(rank).presence == how && !in_order) ranks.push_back(rank);
    }
    if (context.doom || ranks.empty()) continue;
    context.doom =
        make_fault({.cause = cause, .witness = context.rank}, ranks, of(ranks[0]).last_words);
  }
}

}  // namespace ringway
