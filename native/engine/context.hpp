// A group, as the engine knows it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/config.hpp"
#include "engine/fault.hpp"
#include "engine/frame.hpp"
#include "engine/mailbox.hpp"
#include "engine/request.hpp"
#include "engine/stream.hpp"

namespace ringway {

struct Collective;

inline constexpr uint32_t kLanes = 2;

struct Claim {
  uint32_t number = 0;
  Call call{};
};

struct Member {
  Peer peer = 0;
  std::array<Stream, kLanes> streams;
  uint32_t reached = 0;   // how many collectives it has said that it called,
  uint32_t finished = 0;  // and for how many it has sent all that it will
  bool left = false;      // it has said farewell, so `reached` is final
  bool asked = false;     // it has yet to answer an inquiry
  // The calls that it told us of before we had made ours of those numbers.
  std::vector<Claim> claims;
  // The name of an opaque dtype travels only when it differs from the last one in that direction.
  std::string dtype_sent;
  std::string dtype_received;

  [[nodiscard]] bool has_finished(uint32_t number) const { return before(number, finished); }
};

// The last vote that was finished on this rank.
struct Verdict {
  uint64_t votes = 0;  // how many have been, that one included
  int64_t tally = 0;
};

struct Context {
  Context(uint64_t id, const std::vector<Peer>& peers, const Config& config, bool near);

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  Member& member(int of) { return members[static_cast<size_t>(of)]; }
  // -1 for a peer that is no member.
  [[nodiscard]] int rank_of(Peer peer) const {
    const auto index = static_cast<size_t>(peer);
    return index < ranks.size() ? ranks[index] : -1;
  }

  // Whether it comes just before or after this rank, in a ring.
  [[nodiscard]] bool is_beside(int other) const {
    return (rank + 1) % size() == other || (other + 1) % size() == rank;
  }

  // What a frame takes of its stream's window.
  [[nodiscard]] uint32_t cost(size_t length) const {
    return 1 + static_cast<uint32_t>(length >> cost_shift);
  }

  uint32_t record(const Call& call) {
    history[issued % history.size()] = call;
    return issued++;
  }
  [[nodiscard]] const Call& last_call() const { return history[(issued - 1) % history.size()]; }
  // How many collectives are over for this rank.
  [[nodiscard]] uint32_t finished() const;
  // Our call of that number, which we must have made, or null if it is forgotten.
  [[nodiscard]] const Call* recall(uint32_t number) const;
  // A mismatch if that call differs.
  [[nodiscard]] FaultPtr compare(int with, uint32_t number, const Call& theirs) const;
  // Compares the calls that peers have sent or told of with ours, as far as we have made them.
  FaultPtr audit();
  // Numbers wrap, so this keeps what members said long ago from passing for the future.
  void age();
  // The members that have not said that they called that collective.
  [[nodiscard]] std::vector<int32_t> absent_from(uint32_t number) const;

  const uint64_t id;
  int rank = 0;
  std::vector<Member> members;
  std::vector<int> ranks;  // by peer

  size_t frame_limit = 0;  // bytes in a frame of a collective
  unsigned cost_shift = 0;
  uint32_t window = 0;

  // Collectives run one at a time, in the order called.
  Collective* running = nullptr;
  Collective* newest = nullptr;
  uint32_t issued = 0;
  uint32_t confirmed = 0;  // every member is known to have called this many
  size_t waiting_frames = 0;
  Verdict verdict;

  Mailbox mailbox;
  size_t unannounced = 0;  // sends whose envelope has not left
  size_t receiving = 0;    // receives that are matched and not done

  size_t pending = 0;  // requests of every type
  Closing* closing = nullptr;
  bool closed = false;
  bool active = false;  // on the engine's list
  int leavers = 0;

  // A member has failed. What needs nothing more from it may still finish.
  FaultPtr doom;
  // Found where the group could not be revoked on the spot. The next tick does that.
  FaultPtr broken;
  // The group is revoked, and nothing finishes.
  FaultPtr fault;

  bool moved = false;    // since the last tick
  double stalled = 0;    // seconds for which requests have been pending and none has moved
  uint32_t watched = 0;  // the collective that was waited for at the last tick,
  double unasked = 0;    // and for how long since the last inquiry

  // Longer than the window lets a rank run ahead of one that it sends to.
  std::array<Call, 512> history{};
};

}  // namespace ringway
