// The transport of a job on several hosts: shared memory within this one, and rails to the rest.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "engine/config.hpp"
#include "engine/transport.hpp"
#include "shm/transport.hpp"
#include "tcp/rails.hpp"

namespace ringway::tcp {

class Network final : public Transport {
 public:
  // `neighbours` have the seats behind `shared_memory`, in order. This peer is one of them.
  Network(const Config& config, Setup setup, const std::vector<Peer>& neighbours,
          int shared_memory);

  [[nodiscard]] bool is_near(Peer peer) const override {
    return only_tcp_ ? peer == self_ : shares_memory(peer);
  }
  [[nodiscard]] bool shares_memory(Peer peer) const override { return seat(peer) >= 0; }
  [[nodiscard]] bool in_touch(Peer peer) const override;
  void touch(Peer peer) override;
  void introduce(Peer peer, uint16_t port) override { far_.introduce(peer, port); }
  [[nodiscard]] std::vector<Path> paths(Peer peer) const override;

  std::byte* reserve(std::span<const Peer> to, size_t length) override;
  std::byte* reserve_in_place(Peer to, const Payload& payload) override;
  void fill(std::byte* room, const std::byte* data, size_t length) override;
  void post(Peer to, const Header& header) override;
  bool congested(Peer to) override;
  void flush() override;
  [[nodiscard]] bool busy() const override { return near_.busy() || far_.busy(); }
  bool poll(Sink& sink) override;
  void release(Peer from, Lease lease) override;
  bool read(Peer from, const Loan& loan, size_t offset, std::span<std::byte> into) override;
  void tick(double elapsed) override;

  void declare(Sleeper who) override;
  void sleep(Sleeper who, std::chrono::nanoseconds limit) override;
  void wake(Sleeper who) override { near_.wake(who); }

  void attach() override { near_.attach(); }
  void beat() override { near_.beat(); }
  void leave(Presence how, std::string_view last_words) override;
  Presence presence(Peer peer) override;
  uint64_t pulse(Peer peer) override;
  std::string last_words(Peer peer) override;
  void fence(Peer peer) override;
  [[nodiscard]] bool fenced() const override { return near_.fenced() || far_.evicted(); }
  void forget(Peer peer) override;

 private:
  [[nodiscard]] Peer seat(Peer peer) const { return seats_[static_cast<size_t>(peer)]; }

  const Peer self_;
  const bool only_tcp_;
  const std::vector<Peer> neighbours_;  // by seat
  const std::vector<Peer> seats_;       // by peer; -1 for one on another host
  shm::SharedMemory near_;
  Rails far_;

  // Lets the rails' events through to the background thread, while that is the declared sleeper.
  Poller gate_;
  bool gate_open_ = false;
  std::atomic<bool> look_thoroughly_{true};

  // The payload between `reserve` and `post`.
  std::vector<Peer> to_seats_;
  Buffer payload_;
  uint32_t length_ = 0;
  const std::byte* to_copy_ = nullptr;  // where it was written instead, for near peers
};

}  // namespace ringway::tcp
