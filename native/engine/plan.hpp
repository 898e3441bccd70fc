// A plan as the runner reads it. src/ringway/plans/steps.py explains plans.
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

  int rank;       // whose next frame, or kLocal
  Buffer buffer;  // where it lies; for a frame, where it lay on its sender
};

// Send, receive, reduce and copy all have this form: take sources, and keep or forward the result.
struct Step {
  std::vector<Source> sources;
  bool takes_frames = false;
  bool reduces = false;             // otherwise there is one source, which is copied
  Buffer buffer = Buffer::kOutput;  // what the result is
  bool keep = false;
  std::vector<uint32_t> blocks;
  std::vector<int> forward;         // ranks
  std::vector<Peer> forward_peers;  // the same, as the transport knows them
  bool answers = false;             // it forwards only to a rank that is one of its sources
};

struct Plan {
  static constexpr size_t kNever = std::numeric_limits<size_t>::max();

  size_t up_to = kNever;  // the largest call, in bytes, that takes this plan
  uint32_t blocks = 1;
  std::vector<std::vector<Step>> rounds;
  bool is_exchange = false;  // it has the shape that express.hpp needs

  // The same on every rank:
  uint32_t width = 1;  // the most blocks that any rank puts in a frame or keeps as scratch

  std::vector<uint32_t> scratch_slot;  // by block number
  uint32_t scratch_slots = 0;
};

}  // namespace ringway
