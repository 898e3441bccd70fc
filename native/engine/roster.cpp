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
    {Presence::kVanished, Cause::kVanished},
    {Presence::kCrashed, Cause::kCrashed},
    {Presence::kFenced, Cause::kSilent},
    {Presence::kUnreachable, Cause::kUnreachable},
    {Presence::kRaised, Cause::kRaised},
    {Presence::kLeft, Cause::kLeft},
}};

constexpr bool is_death(Cause cause) {
  return cause == Cause::kCrashed || cause == Cause::kVanished;
}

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
  std::erase_if(withheld_, [&](Peer peer) {
    if (!may_vouch_for(peer)) return false;
    announce(peer, true);
    return true;
  });
  std::vector<Peer> gone = std::exchange(newly_proven_, {});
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
  return gone;
}

bool Roster::has_gone(Peer peer, double elapsed) {
  Vitals& its = vitals(peer);
  const uint64_t pulse = transport_.pulse(peer);
  // With no pulse yet it is still starting, or not connected.
  its.silence = pulse == its.pulse && pulse != 0 ? its.silence + elapsed : 0;
  its.pulse = pulse;
  const bool accused = its.silence > config_.heartbeat_timeout || its.rumour == Presence::kFenced ||
                       (its.rumour == Presence::kVanished && transport_.is_near(peer));
  if (accused && transport_.presence(peer) == Presence::kHere) transport_.fence(peer);

  const Presence seen = transport_.presence(peer);
  const bool ended =
      seen == Presence::kLeft || seen == Presence::kRaised || seen == Presence::kCrashed;
  // Of a far peer, one who was nearer to it knows best.
  const bool by_rumour = its.rumour != Presence::kHere && !ended && !transport_.is_near(peer);
  its.presence = by_rumour ? its.rumour : seen;
  if (its.presence == Presence::kHere) return false;
  if (!by_rumour) its.last_words = transport_.last_words(peer).substr(0, kMostLastWords);
  // Only its link may have failed. A peer that has ended is not fenced, which would hide how.
  if (!ended && transport_.shares_memory(peer)) transport_.fence(peer);
  its.proven |= ended || transport_.shares_memory(peer);
  return true;
}

bool Roster::may_vouch_for(Peer peer) {
  return std::ranges::all_of(vitals(peer).estranged, [&](Peer other) {
    return vitals(other).announced || vitals(other).vacant;
  });
}

void Roster::announce(Peer peer, bool with_proof) {
  Vitals& its = vitals(peer);
  its.announced = true;
  if (leaving || its.presence == Presence::kLeft) return;
  const unsigned how = static_cast<unsigned>(its.presence) | (with_proof ? kProven : 0U);
  const Header obituary{.number = static_cast<uint32_t>(peer),
                        .type = FrameType::kObituary,
                        .lane = static_cast<uint8_t>(how)};
  for (Peer other = 0; other < config_.peers; ++other) {
    const bool sees_it = transport_.is_near(other) && transport_.is_near(peer);
    if (other != config_.self && !sees_it && vitals(other).watched() &&
        transport_.in_touch(other)) {
      outbox_.send(other, obituary, std::as_bytes(std::span(its.last_words)));
    }
  }
}

void Roster::on_obituary(Peer from, const Header& header, Payload payload) {
  const auto peer = static_cast<Peer>(header.number);
  const auto how = static_cast<Presence>(header.lane & ~kProven);
  const bool proven = (header.lane & kProven) != 0;
  Vitals& its = vitals(peer);
  Vitals& source = vitals(from);
  if (!proven) source.estranged.insert(peer);
  if (its.proven) return;
  const bool gone = its.presence != Presence::kHere;
  if (proven) {
    its.proven = true;
    its.estranged.insert(source.estranged.begin(), source.estranged.end());
    if (gone) {
      its.presence = how;
      newly_proven_.push_back(peer);
    }
  } else if (gone || how == Presence::kUnreachable || (is_accusation(how) && !credible(from))) {
    return;
  }
  its.rumour = how;
  its.last_words.assign(reinterpret_cast<const char*>(payload.data), payload.length);
}

void Roster::drop(Peer peer) {
  Vitals& its = vitals(peer);
  if (its.rumour == Presence::kHere) its.rumour = Presence::kFenced;
}

News Roster::departure(Peer peer) {
  const Vitals& its = vitals(peer);
  const bool vouches = its.proven && may_vouch_for(peer);
  if (its.proven && !vouches) withheld_.push_back(peer);
  announce(peer, vouches);
  return {peer, its.presence, its.last_words, its.proven};
}

void Roster::note_departures(Context& context) const {
  const auto of = [&](int rank) -> const Vitals& {
    return vitals_[static_cast<size_t>(context.member(rank).peer)];
  };
  // Ranks that die together are seen one by one, and a call that waits for any of them must fail at
  // once. So the doom names all that have crashed or vanished so far.
  if (context.doom && is_death(context.doom->facts.cause)) context.doom = nullptr;
  for (const auto& [how, cause] : kCauses) {
    std::vector<int32_t> ranks;
    for (int rank = 0; rank < context.size(); ++rank) {
      const bool in_order = how == Presence::kLeft && context.member(rank).left;
      if (of(rank).presence == how && !in_order) ranks.push_back(rank);
    }
    if (context.doom || ranks.empty()) continue;
    for (int rank = 0; how == Presence::kVanished && rank < context.size(); ++rank) {
      if (of(rank).presence == Presence::kCrashed) ranks.push_back(rank);
    }
    std::ranges::sort(ranks);
    context.doom =
        make_fault({.cause = cause, .witness = context.rank}, ranks, of(ranks[0]).last_words);
  }
}

}  // namespace ringway
