// Which processes of the job are still there.
//
// A rank watches all on its own host, those that it has used, and the next one on another host, so
// that none dies unseen, even with its whole host. Word of a failure is passed along all those
// connections.
#pragma once

#include <string>
#include <vector>

#include "engine/config.hpp"
#include "engine/context.hpp"
#include "engine/newsdesk.hpp"
#include "engine/outbox.hpp"
#include "engine/transport.hpp"

namespace ringway {

class Roster {
 public:
  Roster(Transport& transport, Outbox& outbox, const Config& config);

  // The peers that have gone since the last look. Fences those that have been silent too long.
  std::vector<Peer> look(double elapsed);
  void on_obituary(Peer from, const Header& header, Payload payload);
  // Dooms the group if it has lost a member that should still be there.
  void note_departures(Context& context) const;
  // What is known of a peer that has just gone.
  News departure(Peer peer);
  // Starts to watch a peer that joins, or that was there when this one joined.
  void admit(Peer peer) { vitals(peer).vacant = false; }
  // Has a peer fenced at the next look, since another rank has given up on it.
  void drop(Peer peer);
  // Whether to believe that peer when it calls another silent. Of two that accuse each other, only
  // one need go.
  [[nodiscard]] bool credible(Peer peer) { return vitals(peer).rumour != Presence::kFenced; }

  bool leaving = false;  // from then on, what this rank sees is not worth telling

 private:
  struct Vitals {
    Presence presence = Presence::kHere;
    Presence rumour = Presence::kHere;
    std::string last_words;
    uint64_t pulse = 0;
    double silence = 0;
    bool vacant = false;

    [[nodiscard]] bool watched() const { return presence == Presence::kHere && !vacant; }
  };

  Vitals& vitals(Peer peer) { return vitals_.at(static_cast<size_t>(peer)); }
  bool has_gone(Peer peer, double elapsed);
  void announce(Peer peer);

  Transport& transport_;
  Outbox& outbox_;
  const Config& config_;
  std::vector<Vitals> vitals_;
};

}  // namespace ringway
