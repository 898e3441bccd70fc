#include "engine/context.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "engine/collective.hpp"

namespace ringway {
namespace {

// Credit comes back by half windows, so four frames leave room for the two that plans count on.
constexpr size_t kFramesPerWindow = 4;
constexpr size_t kUnitsPerFrame = 64;
constexpr size_t kWidestElement = 16;

}  // namespace

Context::Context(uint64_t id, const std::vector<Peer>& peers, const Config& config, bool near)
    : id(id), members(peers.size()) {
  for (int index = 0; index < size(); ++index) {
    const auto peer = static_cast<size_t>(peers[static_cast<size_t>(index)]);
    if (peer >= static_cast<size_t>(config.peers)) throw std::invalid_argument("no such peer");
    if (peer >= ranks.size()) ranks.resize(peer + 1, -1);
    ranks[peer] = index;
    member(index).peer = static_cast<Peer>(peer);
  }
  rank = rank_of(config.self);
  if (rank < 0) throw std::invalid_argument("this process is not in the group");
  history.back().kind = Kind::kForgotten;  // the last call, while there has been none

  // Frames shrink as the group grows, so that full windows to all members fit one share.
  const size_t streams = kLanes * std::max<size_t>(members.size() - 1, 1);
  frame_limit = std::min(config.frame_limit(near), config.share() / (streams * kFramesPerWindow));
  frame_limit = std::max(frame_limit, 2 * members.size() * kWidestElement);
  cost_shift = static_cast<unsigned>(std::bit_width((frame_limit - 1) / kUnitsPerFrame));
  window = static_cast<uint32_t>(kFramesPerWindow) * cost(frame_limit);
}

uint32_t Context::finished() const { return running != nullptr ? running->number : issued; }

const Call* Context::recall(uint32_t number) const {
  if (issued - number <= history.size()) return &history[number % history.size()];
  // Calls that are queued behind a pending one can push it out of the history.
  const Collective* pending = running;
  while (pending != nullptr && before(pending->number, number)) pending = pending->next;
  return pending != nullptr && pending->number == number ? &pending->call : nullptr;
}

FaultPtr Context::compare(int with, uint32_t number, const Call& theirs) const {
  const Call* const known = recall(number);
  if (known == nullptr || agree(*known, theirs)) return nullptr;
  const Call& ours = *known;
  return make_fault(
      {.cause = Cause::kMismatch, .witness = rank, .number = number, .calls = {ours, theirs}},
      {with});
}

FaultPtr Context::audit() {
  for (int other = 0; other < size(); ++other) {
    Member& them = member(other);
    for (auto claim = them.claims.begin(); claim != them.claims.end();) {
      if (!before(claim->number, issued)) {
        ++claim;
      } else if (auto found = compare(other, claim->number, claim->call)) {
        return found;
      } else {
        claim = them.claims.erase(claim);
      }
    }
    for (const Stream& stream : them.streams) {
      if (!stream.head || !before(stream.head->header.number, issued)) continue;
      const Header& header = stream.head->header;
      if (auto found = compare(other, header.number, header.call)) return found;
      // Nothing will take this frame, and it would hold up all behind it.
      if (before(header.number, finished()) && recall(header.number) == nullptr) {
        Facts facts{.cause = Cause::kMismatch, .witness = rank, .number = header.number};
        facts.calls[0].kind = Kind::kForgotten;
        facts.calls[1] = header.call;
        return make_fault(facts, {other});
      }
    }
  }
  return nullptr;
}

void Context::age() {
  const uint32_t long_ago = issued - (uint32_t{1} << 30U);
  for (Member& them : members) {
    if (before(them.reached, long_ago)) them.reached = long_ago;
    if (before(them.finished, long_ago)) them.finished = long_ago;
  }
}

std::vector<int32_t> Context::absent_from(uint32_t number) const {
  std::vector<int32_t> absent;
  for (int other = 0; other < size(); ++other) {
    const Member& them = members[static_cast<size_t>(other)];
    if (other != rank && !before(number, them.reached)) absent.push_back(other);
  }
  return absent;
}

}  // namespace ringway
