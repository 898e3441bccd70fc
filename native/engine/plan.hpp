// A collective's plan for one rank, in the form that PlanExecutor runs: rounds of steps.
// src/ringway/plans/steps.py explains plans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "engine/frame.hpp"

namespace ringway {

enum class Buffer : uint8_t { kInput, kOutput, kScratch };

struct Source {
  static constexpr int kLocal = -1;

  int rank;       // the rank whose next frame is the source, or kLocal
  Buffer buffer;  // where the data lies; for a frame, where it lay on its sender
};

// One step of a plan. Send, receive, reduce and copy all have this form: read the sources, then
// keep the result, forward it, or both.
struct Step {
  std::vector<Source> sources;
  bool takes_frames = false;
  bool reduces = false;             // otherwise there is one source, which is copied
  Buffer buffer = Buffer::kOutput;  // the buffer that the result belongs to
  bool keep = false;
  std::vector<uint32_t> blocks;
  std::vector<int> forward;         // ranks
  std::vector<Peer> forward_peers;  // the same ranks, as peers
  bool replies = false;  // the step forwards to only one rank, which is also one of its sources
};

struct Plan {
  static constexpr size_t kNever = std::numeric_limits<size_t>::max();

  size_t up_to = kNever;  // the largest call, in bytes, that takes this plan
  uint32_t blocks = 1;
  std::vector<std::vector<Step>> rounds;
  bool is_exchange = false;  // the plan has the shape that FastPath needs

  // The most blocks that any rank puts in a frame or keeps as scratch. It is equal on all ranks.
  uint32_t width = 1;
  // The most peers that any rank sends to or receives from. It is equal on all ranks. The default
  // stands for all members.
  uint32_t fan_out = std::numeric_limits<uint32_t>::max();

  std::vector<uint32_t> scratch_slot;  // by block number
  uint32_t scratch_slots = 0;
};

}  // namespace ringway
