// Decides which thread moves the engine forward, and how threads wait.
//
// A caller that waits drives the engine itself: it spins, then yields, then sleeps. While no
// caller is awake, peers are told whom to wake: a sleeping caller, or else, if requests are
// pending, the background thread. That thread also beats, and calls for a tick at intervals.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <thread>

#include "engine/config.hpp"
#include "engine/fault.hpp"
#include "engine/request.hpp"
#include "engine/transport.hpp"
#include "engine/yields.hpp"

namespace ringway {

using Clock = std::chrono::steady_clock;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Held only for bounded work, and taken on every call, so it never sleeps in the kernel.
class Lock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    if (try_lock()) return;
    wanted_.fetch_add(1, std::memory_order_relaxed);
    while (!try_lock()) sched_yield();
    wanted_.fetch_sub(1, std::memory_order_relaxed);
  }
  void unlock() { held_.store(false, std::memory_order_release); }
  [[nodiscard]] bool wanted() const { return wanted_.load(std::memory_order_relaxed) > 0; }

 private:
  std::atomic<bool> held_{false};
  std::atomic<int> wanted_{0};
};

class Work {
 public:
  // Does a bounded amount of what can be done, and says whether anything was.
  virtual bool progress() = 0;
  // Whether there is work that belongs to no request.
  [[nodiscard]] virtual bool busy() const = 0;
  virtual void tick(double elapsed) = 0;

 protected:
  ~Work() = default;
};

class Driver {
 public:
  static constexpr std::chrono::milliseconds kTick{25};

  // A caller's stay in the engine. It holds the lock.
  class Visit {
   public:
    explicit Visit(Driver& driver) : driver_(driver) {
      driver_.lock_.lock();
      driver_.take_over();
    }
    ~Visit() {
      driver_.hand_over();
      driver_.lock_.unlock();
    }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;

   private:
    Driver& driver_;
  };

  Driver(Transport& transport, Work& work, const Config& config);

  // Both outside a visit. After `stop`, no thread touches the transport again.
  void start();
  void stop();

  // The rest within one.
  void add(Request& request);
  void finish(Request& request, FaultPtr fault = nullptr);
  // Whether no request is pending and no tick is due.
  [[nodiscard]] bool idle() const {
    return pending_ == 0 && !tick_due_.load(std::memory_order_relaxed);
  }
  bool step();
  // Calls `ready` until it says yes, for a microsecond or two at most, and drives nothing.
  template <class Ready>
  void glance(const Ready& ready) {
    for (unsigned left = std::min(spins_, kGlances); !ready() && left > 0; --left) {
      transport_.flush();
      relax();
    }
  }
  // Drives for some microseconds. Both say whether the request is done.
  bool spin(const Request& request);
  // Drives until `limit` has passed.
  bool wait(Request& request, Clock::duration limit);

 private:
  static constexpr unsigned kGlances = 64;

  void take_over();
  void hand_over();
  void declare(Sleeper who);
  void give_way(Clock::time_point now);
  void sleep(Request& request, Clock::duration limit);
  void run_background();
  bool drive_background(Clock::time_point now, Clock::time_point& last_move);

  Transport& transport_;
  Work& work_;
  const unsigned spins_;
  const int home_;  // when cores are short, which of them to keep to
  unsigned turns_ = 0;
  Yields yields_;

  Lock lock_;
  size_t pending_ = 0;
  int awake_ = 0;  // callers that are driving
  int asleep_ = 0;
  bool polling_ = false;  // one of the sleepers is in the transport; the others are on `woken_`
  std::atomic<bool> declared_{false};
  bool stopped_ = false;
  std::condition_variable_any woken_;

  std::atomic<bool> tick_due_{false};
  Clock::time_point last_tick_ = Clock::now();
  std::atomic<bool> stopping_{false};
  std::thread background_;
};

}  // namespace ringway
