// Flags in shared memory that belong to none of the libraries under test. Loaded with ctypes.

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace {

struct alignas(128) Flag {
  std::atomic<std::uint64_t> value;

  void wait_for(std::uint64_t wanted, int spins) const {
    while (value.load(std::memory_order_acquire) < wanted) {
      if (spins > 0) {
        --spins;
      } else {
        sched_yield();
      }
    }
  }
};

// A flag for each rank. Each counts its own steps there, and all take the same steps.
std::uint64_t next_step(const Flag& mine) { return mine.value.load(std::memory_order_relaxed) + 1; }

}  // namespace

// A barrier.
extern "C" void sync_ranks(Flag* flags, int rank, int size, int spins) {
  const std::uint64_t step = next_step(flags[rank]);
  flags[rank].value.store(step, std::memory_order_release);
  for (int peer = 0; peer < size; ++peer) flags[peer].wait_for(step, spins);
}

// Ping-pong between ranks 0 and 1. Returns the seconds that a flag takes one way.
extern "C" double exchange(Flag* flags, int rank, int trips, int spins) {
  const auto start = std::chrono::steady_clock::now();
  for (int trip = 0; trip < trips; ++trip) {
    const std::uint64_t step = next_step(flags[rank]);
    if (rank == 1) flags[0].wait_for(step, spins);
    flags[rank].value.store(step, std::memory_order_release);
    if (rank == 0) flags[1].wait_for(step, spins);
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / (2.0 * trips);
}
