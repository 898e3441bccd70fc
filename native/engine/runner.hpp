// Runs plans. It never waits: each call does what can be done, and the next goes on from there.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "engine/collective.hpp"
#include "engine/context.hpp"
#include "engine/outbox.hpp"
#include "engine/transport.hpp"
#include "kernels/kernels.hpp"

namespace ringway {

class Runner {
 public:
  enum class Result : uint8_t { kBlocked, kMoved, kDone, kFailed };

  Runner(Transport& transport, Outbox& outbox);

  // Takes each lane at most one segment further. On kFailed, `take_fault` says why.
  Result advance(Collective& collective);
  FaultPtr take_fault() { return std::move(fault_); }
  // For a collective that is done or will never be.
  void retire(Collective& collective);

  void on_frame(Context& context, int from, const Header& header, Payload payload);
  // Copies waiting frames out of the transport's buffers, which other groups may need.
  void spill(Context& context);
  void discard_frames(Context& context);

 private:
  // The part of a block that belongs to one segment, in elements.
  struct Piece {
    size_t skip;
    size_t count;
  };
  // A step, for one segment.
  struct Task {
    Collective& collective;
    const Step& step;
    size_t segment;
    uint8_t lane;

    [[nodiscard]] const Layout& layout() const;
    [[nodiscard]] Piece piece(uint32_t block) const;
    [[nodiscard]] size_t element(Buffer buffer) const;
    [[nodiscard]] std::byte* local(Buffer buffer, uint32_t block, const Piece& piece) const;
    [[nodiscard]] Stream& stream(int rank) const;
    [[nodiscard]] Call call() const;
  };

  void begin(Collective& collective);
  void size_segments(Collective& collective);
  bool adopt_dtype(const Task& task);
  bool advance_lane(Collective& collective, uint8_t index);
  bool run(const Task& task);
  bool has_frames(const Task& task);
  std::byte* reserve(const Task& task, size_t length);
  void compute(const Task& task, Piece piece, std::byte* outgoing);
  void copy(const Task& task, std::byte* target, const std::byte* source, size_t length);
  void post(const Task& task, size_t length);
  void consume(const Task& task);
  void recycle(Context& context, Peer from, std::unique_ptr<Frame> frame);

  Transport& transport_;
  Outbox& outbox_;
  const Kernels& kernels_;
  FaultPtr fault_;
  std::vector<Operand> operands_;
  std::vector<std::unique_ptr<Frame>> spare_frames_;
  std::vector<std::unique_ptr<Workspace>> spare_workspaces_;
};

}  // namespace ringway
