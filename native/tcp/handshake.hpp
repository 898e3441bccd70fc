// Turns a TCP connection into a rail.
//
//   acceptor -> dialer   a challenge
//   dialer -> acceptor   who it is, whom it wants, its own challenge, and a MAC over all that
//   acceptor -> dialer   the same about itself, with a verdict
//   both ways            a probe, large enough to need full-size packets
//
// Every message has a fixed size, and none of its fields is looked at until its MAC is right.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/frame.hpp"
#include "tcp/siphash.hpp"
#include "tcp/socket.hpp"

namespace ringway::tcp {

Bits128 random_bits();

struct Introduction {
  Peer from = 0;
  Peer to = 0;
  uint32_t candidate = 0;
  uint32_t first_sequence = 0;  // of all frames in this direction, on whichever rail
  uint64_t evicts = 0;          // if not zero, `from` has dropped `to` from the job
};

class Handshake {
 public:
  enum class State : uint8_t { kUnderWay, kIntroduced, kDone, kFailed };

  // To dial.
  Handshake(std::unique_ptr<Socket> socket, const Bits128& key, const Introduction& ours);
  // To accept. When it is kIntroduced, give the `reply`.
  Handshake(std::unique_ptr<Socket> socket, const Bits128& key);

  State advance();
  void reply(const Introduction& ours);
  // Lets time pass, and says whether the present step has taken too long.
  bool overdue(double elapsed, double connect_limit);

  [[nodiscard]] bool connected() const { return step_ != Step::kChallenge; }
  [[nodiscard]] double age() const { return age_; }
  // Valid from kIntroduced on; for a dialer, once it is kDone or `evicted`.
  [[nodiscard]] const Introduction& theirs() const { return theirs_.introduction; }
  [[nodiscard]] bool evicted() const { return step_ == Step::kProbe && theirs().evicts != 0; }
  // Why it failed or is overdue.
  [[nodiscard]] std::string why() const;

  std::unique_ptr<Socket> socket;

 private:
  enum class Step : uint8_t { kChallenge, kProof, kVerdict, kProbe };
  struct Proof {
    Introduction introduction;
    Bits128 challenge;
    Bits128 mac;
  };

  [[nodiscard]] Bits128 mac(const Proof& proof, const Bits128& challenge, bool by_dialer) const;
  [[nodiscard]] bool verify() const;
  void send(const void* data, size_t size);
  void send_proof(const Bits128& challenge);
  bool receive(void* data, size_t size);
  State probe();
  void enter(Step step);

  const Bits128& key_;
  const bool dials_;
  Step step_;
  Proof ours_{};
  Proof theirs_{};
  size_t received_ = 0;  // in this step
  size_t probe_sent_ = 0;
  double age_ = 0;
  double step_age_ = 0;
  bool impostor_ = false;
};

}  // namespace ringway::tcp
