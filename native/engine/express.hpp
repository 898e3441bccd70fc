// The short way through a small collective whose plan is a single exchange: send the input to some
// ranks, and reduce it with theirs.
//
// The runner's lanes, segments and queues of frames cost such a call more than the trip between the
// cores does. Here the peers' frames are reduced where they arrive. They are the same frames, so
// the peers may go either way, and at anything unexpected the runner takes over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/collective.hpp"
#include "engine/context.hpp"
#include "engine/transport.hpp"
#include "kernels/kernels.hpp"

namespace ringway {

class Express {
 public:
  enum class Result : uint8_t { kWaiting, kDone, kForRunner };

  explicit Express(Transport& transport) : transport_(transport) {}

  // Numbers the call and runs its first round, or else does nothing and returns false.
  bool send(Collective& c) {
    Context& context = c.context;
    const size_t length = c.call.count * element_size(c.call.dtype);
    if (!is_calm(context) || !fits_one_segment(context, c.call)) return false;
    const Step& step = c.plan.rounds[0][0];
    for (const int rank : step.forward) {
      if (stream(context, rank).in_flight >= context.window) return false;
    }
    std::byte* const room = transport_.reserve(step.forward_peers, length);
    if (room == nullptr) return false;

    transport_.fill(room, c.input.base, length);
    c.number = context.record(c.call);
    c.sent = true;
    Header header{.context = context.id, .number = c.number};
    header.call = c.call;
    for (const int rank : step.forward) {
      header.credit = stream(context, rank).charge(context.cost(length));
      transport_.post(context.member(rank).peer, header);
    }
    return true;
  }

  // Runs the second round, if each peer's next frame is the one that it needs.
  Result receive(Collective& c) {
    Context& context = c.context;
    const std::vector<Source>& sources = c.plan.rounds[1][0].sources;
    if (operands_.size() < sources.size()) operands_.resize(sources.size());
    Operand* operand = operands_.data();
    for (const Source& source : sources) {
      const std::byte* data = c.input.base;
      if (source.rank != Source::kLocal) {
        const Glimpse next = transport_.peek(context.member(source.rank).peer);
        if (next.header == nullptr) return Result::kWaiting;
        if (!belongs(*next.header, c)) return Result::kForRunner;
        data = next.payload;
      }
      *operand++ = {data, false};
    }

    if (c.call.count > 0) {
      const Kernel kernel = find_kernel(kernels_, c.call.dtype, c.call.op);
      kernel({.sources = {operands_.data(), sources.size()},
              .target = c.output.base,
              .mirror = nullptr,
              .count = c.call.count,
              .partial = false,
              .divisor = static_cast<uint32_t>(sources.size())});
    }
    const uint32_t cost = context.cost(c.call.count * element_size(c.call.dtype));
    for (const int rank : c.plan.rounds[0][0].forward) {
      stream(context, rank).owed += cost;  // too little for a frame of its own: `send` paid all
      stream(context, rank).in_flight -= transport_.take(context.member(rank).peer);
    }
    return Result::kDone;
  }

 private:
  static Stream& stream(Context& context, int rank) { return context.member(rank).streams[0]; }

  static bool is_calm(const Context& context) {
    return context.waiting_frames == 0 && context.leavers == 0 && !context.closed &&
           !context.doom && !context.fault;
  }

  // A segment has room for partial results, and is whole cache lines.
  static bool fits_one_segment(const Context& context, const Call& call) {
    return call.count * partial_size(call.dtype, call.op) + 64 <= context.frame_limit;
  }

  static bool belongs(const Header& header, const Collective& c) {
    return header.context == c.context.id && header.number == c.number &&
           header.type == FrameType::kBlocks && header.call == c.call;
  }

  Transport& transport_;
  const Kernels& kernels_ = best_kernels();
  std::vector<Operand> operands_;
};

}  // namespace ringway
