// Finds the waits that will never end: those for a failed member, or in mismatched calls.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/config.hpp"
#include "engine/context.hpp"
#include "engine/fault.hpp"
#include "engine/messages.hpp"
#include "engine/outbox.hpp"
#include "engine/transport.hpp"

namespace ringway {

class Watch {
 public:
  Watch(Transport& transport, Outbox& outbox, Messages& messages, const Config& config);

  // Asks after stalled calls. Gives the reason, if the group must be revoked.
  FaultPtr examine(Context& context, double elapsed);
  // An inquiry, report or farewell. Gives the same.
  FaultPtr on_frame(Context& context, int from, const Header& header);
  // Whether a member that has left, or failed, never called that collective.
  static FaultPtr missing(Context& context, uint32_t number);
  // For a rank that closes the group: a mismatch if a member has closed it after fewer collectives,
  // or after finishing more.
  static FaultPtr compare_counts(Context& context);
  // Tells the members how many collectives this rank has called, and what the last one was.
  void say_farewell(Context& context);
  // Tells them that it has finished them all, before it stops answering.
  void sign_off(Context& context);

 private:
  void report(Context& context, Peer to);
  void tell_all(Context& context, const Header& header);
  void inquire(Context& context, uint32_t number);

  Transport& transport_;
  Outbox& outbox_;
  Messages& messages_;
  const Config& config_;
};

}  // namespace ringway
