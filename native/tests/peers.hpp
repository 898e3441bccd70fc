// Connects the peers of a job, all within this process.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <memory>
#include <vector>

#include "engine/config.hpp"
#include "engine/transport.hpp"
#include "shm/transport.hpp"
#include "tests/check.hpp"

namespace ringway::test {

using Transports = std::vector<std::unique_ptr<Transport>>;  // by peer

inline Config usual(int peers) {
  return {.peers = peers,
          .crowded = peers > 2,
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
inline Config cramped(int peers) {
  Config config = usual(peers);
  config.buffer_memory = kMiB;
  return config;
}

inline Transports over_shared_memory(Config config) {
  const size_t size = shm::Geometry(config).seat_size * static_cast<size_t>(config.peers);
  const int file = memfd_create("seats", MFD_CLOEXEC);
  CHECK(ftruncate(file, static_cast<off_t>(size)) == 0);
  Transports transports;
  for (config.self = 0; config.self < config.peers; ++config.self) {
    transports.push_back(std::make_unique<shm::SharedMemory>(file, config));
  }
  close(file);
  return transports;
}

// Emulators and sandboxes may lack these two.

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
