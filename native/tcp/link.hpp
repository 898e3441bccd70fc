// All that joins this rank to one peer over TCP: it dials rails, replaces those that go silent,
// and spreads frames over them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/config.hpp"
#include "engine/transport.hpp"
#include "tcp/handshake.hpp"
#include "tcp/rail.hpp"
#include "tcp/sequence.hpp"
#include "tcp/setup.hpp"
#include "tcp/shares.hpp"

namespace ringway::tcp {

// What the links of a rank share.
struct Commons {
  const Config config;
  Setup setup;
  Poller poller;
  Buffers buffers;
  bool evicted = false;  // a peer has told us so
};

class Link {
 public:
  Link(Commons& commons, Peer peer);

  void send(Piece::Type type, const Header& header, const Buffer& payload, uint32_t length);
  bool write();
  // Serves the socket with that descriptor, or with -1 all the rails that are up.
  bool serve(int descriptor);
  // The next frame in order. After the last, call `acknowledge_if_due`.
  std::optional<Incoming::Frame> take();
  void acknowledge_if_due();
  void tick(double elapsed);

  // The peer has dialled us, and proved who it is.
  void adopt(std::unique_ptr<Handshake> handshake);
  // The peer is no longer there, or is not to be.
  void close();

  [[nodiscard]] const Outgoing& outgoing() const { return outgoing_; }
  [[nodiscard]] size_t rails_up() const { return up_.size(); }
  [[nodiscard]] bool has_queue() const;
  [[nodiscard]] bool shaking_hands() const;
  [[nodiscard]] std::vector<Path> paths() const;

  const Peer peer;
  Presence presence = Presence::kHere;
  std::string last_words;
  uint64_t pulse = 0;
  bool listed = false;  // for the transport: it has something to write

 private:
  // A candidate, and what has become of it.
  struct Track {
    const Candidate& candidate;
    std::unique_ptr<Rail> rail;
    std::unique_ptr<Handshake> dialled;
    std::unique_ptr<Handshake> accepted;
    std::string why;  // it last failed
    double rest = 0;  // seconds until it may be dialled again
    double next_rest = 0;
    bool worked = false;  // ever
  };

  [[nodiscard]] bool collide(size_t a, size_t b) const;
  [[nodiscard]] Introduction introduce(size_t index) const;
  void dial_eligible();
  void advance(size_t index, std::unique_ptr<Handshake>& handshake);
  void give_up(size_t index, std::unique_ptr<Handshake>& handshake);
  void bring_up(size_t index, Handshake& handshake);
  void take_down(size_t index, std::string why);
  void take_down_broken();
  void dispatch(Outgoing::Part& part, size_t index);
  void dispatch_stranded();
  std::vector<Load> measure_rails();
  // The acknowledgement for a piece that is about to be queued.
  uint32_t acknowledge();
  void beat(Rail& rail);

  Commons& commons_;
  std::vector<Track> tracks_;
  std::vector<size_t> up_;  // the quickest first
  Outgoing outgoing_;
  std::optional<Incoming> incoming_;  // once the peer has told us its first number
  size_t unacknowledged_ = 0;         // bytes that we have taken since we last told the peer
  double age_ = 0;
  double unheard_ = 0;
  bool closed_ = false;
};

}  // namespace ringway::tcp
