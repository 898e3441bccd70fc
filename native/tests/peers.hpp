// Connects the peers of a job, all within this process.
#pragma once

#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "engine/config.hpp"
#include "tests/check.hpp"
#include "transport/router.hpp"
#include "transport/shm/shm_transport.hpp"
#include "transport/transport.hpp"

namespace ringway::test {

using Transports = std::vector<std::unique_ptr<Transport>>;  // by peer

inline Config default_config(int peers) {
  return {.peers = peers,
          .oversubscribed = peers > 2,
          .inline_limit = 256,
          .eager_limit = 256 * kKiB,
          .single_copy_limit = 256 * kKiB,
          .segment_size = 64 * kKiB,
          .buffer_memory = 32 * kMiB,
          .timeout = 600,
          .warn_after = 600,
          .heartbeat_timeout = 600};
}

// The smallest budget that the settings allow.
inline Config small_budget_config(int peers) {
  Config config = default_config(peers);
  config.buffer_memory = kMiB;
  return config;
}

inline int make_shared_memory(Config config, int segments) {
  config.peers = segments;
  const size_t size = shm::SegmentLayout(config).bytes_per_rank * static_cast<size_t>(segments);
  const int file = memfd_create("segments", MFD_CLOEXEC);
  CHECK(ftruncate(file, static_cast<off_t>(size)) == 0);
  return file;
}

inline Transports over_shared_memory(Config config) {
  const int file = make_shared_memory(config, config.peers);
  Transports transports;
  for (config.self = 0; config.self < config.peers; ++config.self) {
    transports.push_back(std::make_unique<shm::ShmTransport>(file, config));
  }
  close(file);
  return transports;
}

inline int listen_on_loopback(uint16_t& port) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  CHECK(listener >= 0 && bind(listener, generic, length) == 0 && listen(listener, SOMAXCONN) == 0);
  CHECK(getsockname(listener, generic, &length) == 0);
  port = ntohs(address.sin_port);
  return listener;
}

// Two rails on loopback join the hosts, and their sequence numbers soon wrap.
inline Transports over_network(Config config, int per_host,
                               const std::function<void(tcp::Setup&, Peer)>& adjust = nullptr) {
  tcp::Setup setup{.key = {1, 2},
                   .routes = {{{0, 0, "", "127.0.0.1", "", 1e9, "first rail"},
                               {1, 1, "", "127.0.0.1", "", 1e9, "second rail"}}},
                   .first_sequence = UINT32_MAX - 100};
  setup.endpoints.resize(static_cast<size_t>(config.peers));
  std::vector<int> listeners(setup.endpoints.size());
  std::ranges::transform(setup.endpoints, listeners.begin(),
                         [](tcp::Endpoint& end) { return listen_on_loopback(end.port); });
  Transports transports;
  for (Peer first = 0; first < config.peers; first += per_host) {
    const int segments = std::min(per_host, config.peers - first);
    std::vector<Peer> local_peers(static_cast<size_t>(segments));
    std::iota(local_peers.begin(), local_peers.end(), first);
    const int file = segments > 1 ? make_shared_memory(config, segments) : -1;
    for (const Peer self : local_peers) {
      config.self = self;
      setup.listeners = {listeners[static_cast<size_t>(self)]};
      if (adjust) adjust(setup, self);
      transports.push_back(std::make_unique<Router>(config, setup, local_peers, file));
      close(setup.listeners[0]);
    }
    if (file >= 0) close(file);
  }
  return transports;
}

inline Transports over_rails(Config config) { return over_network(config, 1); }
inline Transports over_both(Config config) { return over_network(config, 2); }

// Emulators and sandboxes may lack the next two features.

inline bool has_single_copy() {
  const uint64_t value = 1;
  return shm::can_read(getpid(), std::bit_cast<uint64_t>(&value), value);
}

inline bool has_robust_futexes() {
  void* head = nullptr;
  size_t size = 0;
  return syscall(SYS_get_robust_list, 0, &head, &size) == 0;
}

}  // namespace ringway::test
