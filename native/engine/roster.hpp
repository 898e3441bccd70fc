// Which processes of the job are still there.
//
// A rank watches all on its own host, those that it has used, and the next one on another host, so
// that none dies unseen, even with its whole host. Word of a failure is passed along all those
// connections, in obituaries.
//
// A peer's end is proven only by the peer itself, or by one that shares its memory. All else, such
// as silence or a refused connection, may be a split. The proof is passed along too, but never to
// one that the peer had given up on: the peer may have helped a side without it to a majority, and
// to count the peer out would make a second. So a rank passes a proof on only after it has itself
// given up on all those that its sources had.
#pragma once

#include <set>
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
  // An obituary's `lane` is a Presence, with this bit if the sender vouches for it.
  static constexpr unsigned kProven = 0x80;

  Roster(Transport& transport, Outbox& outbox, const Config& config);

  // The peers that have gone since the last look, or whose end has been proven since. Fences those
  // that have been silent too long.
  std::vector<Peer> look(double elapsed);
  void on_obituary(Peer from, const Header& header, Payload payload);
  // Dooms the group if it has lost a member that should still be there.
  void note_departures(Context& context) const;
  // What is known of a peer that `look` has given, which also goes to the other peers. Call it once
  // all that the peer sent has been polled.
  News departure(Peer peer);
  // Starts to watch a peer that joins, or that was there when this one joined.
  void admit(Peer peer) { vitals(peer).vacant = false; }
  // Has a peer fenced at the next look, since another rank has given up on it.
  void drop(Peer peer);
  // Whether to believe that peer when it calls another silent. Of two that accuse each other, only
  // one need go.
  [[nodiscard]] bool credible(Peer peer) { return !is_accusation(vitals(peer).rumour); }

  bool leaving = false;  // from then on, what this rank sees is not worth telling

 private:
  struct Vitals {
    Presence presence = Presence::kHere;
    Presence rumour = Presence::kHere;
    std::string last_words;
    uint64_t pulse = 0;
    double silence = 0;
    bool vacant = false;
    bool proven = false;     // that it has ended, or is fenced
    bool announced = false;  // that it has gone
    // Those that it has given up on without proof, and those that the sources of `proven` had.
    std::set<Peer> estranged;

    [[nodiscard]] bool watched() const { return presence == Presence::kHere && !vacant; }
  };

  static bool is_accusation(Presence how) {
    return how == Presence::kFenced || how == Presence::kVanished;
  }
  Vitals& vitals(Peer peer) { return vitals_.at(static_cast<size_t>(peer)); }
  bool has_gone(Peer peer, double elapsed);
  bool may_vouch_for(Peer peer);
  void announce(Peer peer, bool with_proof);

  Transport& transport_;
  Outbox& outbox_;
  const Config& config_;
  std::vector<Vitals> vitals_;
  std::vector<Peer> newly_proven_;  // that had already gone
  std::vector<Peer> withheld_;      // whose proof may not be passed on yet
};

}  // namespace ringway
