// One call of a collective: its arguments, where its blocks lie, and how far it has got.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/context.hpp"
#include "engine/frame.hpp"
#include "engine/plan.hpp"
#include "engine/request.hpp"

namespace ringway {

// Where the blocks of the input or the output lie, in elements.
struct Layout {
  std::byte* base = nullptr;
  std::span<const size_t> bounds;  // with uneven counts: where each block starts, then the end
  size_t stride = 0;               // otherwise all blocks are this long, up to `total`
  size_t total = 0;
  bool own_only = false;  // it holds just this rank's block

  [[nodiscard]] size_t bound(size_t block) const {
    return bounds.empty() ? std::min(block * stride, total) : bounds[block];
  }
  [[nodiscard]] size_t start(size_t block) const { return own_only ? 0 : bound(block); }
  [[nodiscard]] size_t length(size_t block) const { return bound(block + 1) - bound(block); }
};

// Lane i takes segments i, i + lanes, ... through the plan, so one can work while another waits.
struct Lane {
  size_t segment = 0;
  size_t round = 0;
  std::vector<const Step*> undone;  // of that round
};

// What a running collective needs beside its arguments. It is reused from call to call.
struct Workspace {
  std::array<Lane, kLanes> lanes;
  std::vector<std::byte> scratch;
};

struct Collective final : Request {
  // `call.count` is the elements in all blocks; if pairwise, in one (or 0, with bounds).
  Collective(Context& context, const Plan& plan, const Call& call)
      : Request(Type::kCollective, context), plan(plan), call(call) {}

  const Plan& plan;
  Call call;     // only an untyped call changes, when it takes the dtype of its first data
  Layout input;  // the caller gives `base` and `bounds`
  Layout output;
  Bytes allocated;       // the output of a call that began untyped
  bool is_vote = false;  // it sums one int64, which its group keeps as the verdict

  uint32_t number = 0;
  bool sent = false;  // the express has numbered it and run its first round
  Collective* next = nullptr;

  // Set when it starts to run.
  std::unique_ptr<Workspace> workspace;
  Kernel kernel = nullptr;
  uint32_t divisor = 1;
  uint8_t lanes = 0;
  size_t element = 0;       // bytes
  size_t wide_element = 0;  // bytes of a partial result
  size_t piece = 0;         // elements of one block in one segment
  size_t segments = 0;
  bool past_cache = false;  // the output is too large to be worth caching

  bool stirred = true;  // something has changed that may let it go on
  bool moved = false;   // since the last tick
  int blocked_on = -1;  // the rank that last held up a step
};

}  // namespace ringway
