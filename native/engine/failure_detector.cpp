#include "engine/failure_detector.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace ringway {
namespace {

constexpr size_t kMaxExitReason = 8192;

// A group reports only one cause, the first that applies here. Crashes come first, because a rank
// that raised may only have reacted to one.
constexpr std::array<std::pair<PeerState, Cause>, 6> kCauses = {{
    {PeerState::kConnectionRefused, Cause::kConnectionRefused},
    {PeerState::kCrashed, Cause::kCrashed},
    {PeerState::kFenced, Cause::kSilent},
    {PeerState::kUnreachable, Cause::kUnreachable},
    {PeerState::kRaised, Cause::kRaised},
    {PeerState::kLeft, Cause::kLeft},
}};

constexpr bool is_crash(Cause cause) {
  return cause == Cause::kCrashed || cause == Cause::kConnectionRefused;
}

}  // namespace

FailureDetector::FailureDetector(Transport& transport, ControlQueue& control_queue,
                                 const Config& config)
    : transport_(transport),
      control_queue_(control_queue),
      config_(config),
      health_(static_cast<size_t>(config.peers)) {
  // The spares are not monitored until they join. A replacement monitors nobody at first, because
  // it does not know who is still alive.
  const Peer first_spare = config.peers - config.spares;
  for (Peer peer = config.self < first_spare ? first_spare : 0; peer < config.peers; ++peer) {
    health(peer).inactive = true;
  }
}

std::vector<Peer> FailureDetector::check_peers(double elapsed) {
  elapsed = std::min(elapsed, config_.heartbeat_timeout / 4);
  std::erase_if(withheld_proofs_, [&](Peer peer) {
    if (!may_forward_proof(peer)) return false;
    announce(peer, true);
    return true;
  });
  std::vector<Peer> departed = std::exchange(newly_proven_, {});
  bool has_next = leaving;
  for (Peer step = 1; step < config_.peers; ++step) {
    const Peer peer = (config_.self + step) % config_.peers;
    if (!health(peer).watched()) continue;
    if (has_departed(peer, elapsed)) {
      departed.push_back(peer);
    } else if (!transport_.is_local(peer) && !std::exchange(has_next, true)) {
      transport_.connect(peer);
    }
  }
  return departed;
}

// Updates the state of a monitored peer, and returns whether it has departed.
bool FailureDetector::has_departed(Peer peer, double elapsed) {
  PeerHealth& status = health(peer);
  const uint64_t heartbeat_count = transport_.heartbeat_count(peer);
  // A peer with no heartbeat yet is still starting, or is not connected.
  status.silence = heartbeat_count == status.heartbeat_count && heartbeat_count != 0
                       ? status.silence + elapsed
                       : 0;
  status.heartbeat_count = heartbeat_count;
  const bool is_suspect =
      status.silence > config_.heartbeat_timeout || status.reported_state == PeerState::kFenced ||
      (status.reported_state == PeerState::kConnectionRefused && transport_.is_local(peer));
  if (is_suspect && transport_.state(peer) == PeerState::kAlive) transport_.fence(peer);

  const PeerState seen = transport_.state(peer);
  const bool ended =
      seen == PeerState::kLeft || seen == PeerState::kRaised || seen == PeerState::kCrashed;
  // For a remote peer, prefer the report of a rank that was closer to it.
  const bool by_report =
      status.reported_state != PeerState::kAlive && !ended && !transport_.is_local(peer);
  status.state = by_report ? status.reported_state : seen;
  if (status.state == PeerState::kAlive) return false;
  if (!by_report) status.exit_reason = transport_.exit_reason(peer).substr(0, kMaxExitReason);
  // Fence the peer, since only its connection may have failed. A peer that has ended is not fenced,
  // because that would hide how it ended.
  if (!ended && transport_.shares_memory(peer)) transport_.fence(peer);
  status.proven |= ended || transport_.shares_memory(peer);
  return true;
}

bool FailureDetector::may_forward_proof(Peer peer) {
  return std::ranges::all_of(health(peer).suspected, [&](Peer other) {
    return health(other).announced || health(other).inactive;
  });
}

// Sends a failure notice to the connected peers that cannot see the failure in shared memory.
void FailureDetector::announce(Peer peer, bool with_proof) {
  PeerHealth& status = health(peer);
  status.announced = true;
  if (leaving || status.state == PeerState::kLeft) return;
  const unsigned how = static_cast<unsigned>(status.state) | (with_proof ? kProven : 0U);
  const Header notice{.number = static_cast<uint32_t>(peer),
                      .type = FrameType::kPeerFailed,
                      .lane = static_cast<uint8_t>(how)};
  for (Peer other = 0; other < config_.peers; ++other) {
    const bool sees_it = transport_.is_local(other) && transport_.is_local(peer);
    if (other != config_.self && !sees_it && health(other).watched() &&
        transport_.connected(other)) {
      control_queue_.send(other, notice, std::as_bytes(std::span(status.exit_reason)));
    }
  }
}

void FailureDetector::on_peer_failed(Peer from, const Header& header, Payload payload) {
  const auto peer = static_cast<Peer>(header.number);
  const auto how = static_cast<PeerState>(header.lane & ~kProven);
  const bool proven = (header.lane & kProven) != 0;
  PeerHealth& status = health(peer);
  PeerHealth& source = health(from);
  if (!proven) source.suspected.insert(peer);
  if (status.proven) return;
  const bool departed = status.state != PeerState::kAlive;
  if (proven) {
    status.proven = true;
    status.suspected.insert(source.suspected.begin(), source.suspected.end());
    if (departed) {
      status.state = how;
      newly_proven_.push_back(peer);
    }
  } else if (departed || how == PeerState::kUnreachable ||
             (is_suspicion(how) && !is_trusted(from))) {
    return;
  }
  status.reported_state = how;
  status.exit_reason.assign(reinterpret_cast<const char*>(payload.data), payload.length);
}

bool FailureDetector::drop_peer(Peer peer, Peer accuser) {
  if (accuser != config_.self && !is_trusted(accuser)) return false;
  PeerHealth& status = health(peer);
  if (status.reported_state == PeerState::kAlive) status.reported_state = PeerState::kFenced;
  return true;
}

MembershipEvent FailureDetector::departure(Peer peer) {
  const PeerHealth& status = health(peer);
  const bool forwards_proof = status.proven && may_forward_proof(peer);
  if (status.proven && !forwards_proof) withheld_proofs_.push_back(peer);
  announce(peer, forwards_proof);
  return {peer, status.state, status.exit_reason, status.proven};
}

void FailureDetector::record_failures(Context& context) const {
  const auto of = [&](int rank) -> const PeerHealth& {
    return health_[static_cast<size_t>(context.member(rank).peer)];
  };
  // Ranks that die together are detected one by one, and a call that waits for any of them must
  // fail at once. So rebuild the fault, to name all ranks that have crashed or refuse connections
  // so far.
  if (context.member_failure && is_crash(context.member_failure->info.cause))
    context.member_failure = nullptr;
  for (const auto& [how, cause] : kCauses) {
    std::vector<int32_t> ranks;
    for (int rank = 0; rank < context.size(); ++rank) {
      const bool in_order = how == PeerState::kLeft && context.member(rank).left;
      if (of(rank).state == how && !in_order) ranks.push_back(rank);
    }
    if (context.member_failure || ranks.empty()) continue;
    for (int rank = 0; how == PeerState::kConnectionRefused && rank < context.size(); ++rank) {
      if (of(rank).state == PeerState::kCrashed) ranks.push_back(rank);
    }
    std::ranges::sort(ranks);
    context.member_failure =
        make_fault({.cause = cause, .observer = context.rank}, ranks, of(ranks[0]).exit_reason);
  }
}

}  // namespace ringway
