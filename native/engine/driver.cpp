#include "engine/driver.hpp"

#include <pthread.h>
#include <sys/eventfd.h>

#include <csignal>
#include <future>
#include <mutex>
#include <utility>

#include "engine/context.hpp"

namespace ringway {
namespace {

using namespace std::chrono_literals;

// Some tens of microseconds. With more ranks than cores, the peer needs the core that we spin on.
constexpr unsigned kSpins = 1000;
constexpr unsigned kNetworkedSpins = 100;
// Waking from sleep takes tens of microseconds, which is small only beside a wait this long.
constexpr auto kYieldFor = 2ms;
// The background thread shares a core with the user's computation, so it gives up much sooner.
constexpr auto kBackgroundSpin = 30us;

// A longer gap between ticks means that this process was not running, and perhaps the whole job.
constexpr auto kLongestTick = 100ms;
constexpr unsigned kYieldsPerSpread = 32;

// Ranks that keep yielding all look busy to the kernel, which then leaves seven on one core and one
// on the other for seconds, at a quarter of the speed. This moves the thread, and leaves it free.
void move_to_own_core(size_t home) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) < 0) return;
  home %= static_cast<size_t>(CPU_COUNT(&allowed));
  int cpu = 0;
  while (CPU_ISSET(cpu, &allowed) == 0 || home-- > 0) ++cpu;
  if (cpu == sched_getcpu()) return;
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(cpu, &one);
  sched_setaffinity(0, sizeof one, &one);
  sched_setaffinity(0, sizeof allowed, &allowed);
}

unsigned spins_for(const Config& config) {
  if (config.crowded) return 0;
  return config.networked ? kNetworkedSpins : kSpins;
}

}  // namespace

Driver::Driver(Transport& transport, Work& work, const Config& config)
    : transport_(transport),
      work_(work),
      spins_(spins_for(config)),
      home_(config.crowded ? config.self : -1) {}

void Driver::start() {
  std::promise<void> attached;
  std::future<void> ready = attached.get_future();
  background_ = std::thread([this, attached = std::move(attached)]() mutable {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // signals should interrupt the callers' sleep
    pthread_setname_np(pthread_self(), "ringway");
    transport_.attach();
    attached.set_value();
    run_background();
  });
  ready.wait();
}

void Driver::stop() {
  if (!background_.joinable()) return;
  stopping_.store(true);
  transport_.wake(Sleeper::kBackground);
  background_.join();
  for (;; sched_yield()) {
    const std::lock_guard hold(lock_);
    stopped_ = awake_ + asleep_ == 0;
    if (stopped_) return;
  }
}

void Driver::add(Request& request) {
  ++pending_;
  ++request.context.pending;
}

void Driver::finish(Request& request, FaultPtr fault) {
  // Peers reuse the buffers of a rank that they have fenced, so what it read may be anything.
  if (!fault && !stopped_ && transport_.fenced()) fault = make_fault({.cause = Cause::kEvicted});
  --pending_;
  --request.context.pending;
  request.context.moved = true;
  request.fault = std::move(fault);
  request.done = true;
  if (request.notify >= 0) eventfd_write(request.notify, 1);
  if (request.sleepers > 0) {
    woken_.notify_all();
    if (polling_) transport_.wake(Sleeper::kCaller);
  }
}

bool Driver::step() {
  if (tick_due_.load(std::memory_order_relaxed)) [[unlikely]] {
    tick_due_.store(false, std::memory_order_relaxed);
    const Clock::time_point now = Clock::now();
    const Clock::duration gap = now - std::exchange(last_tick_, now);
    work_.tick(std::chrono::duration<double>(std::min<Clock::duration>(gap, kLongestTick)).count());
  }
  return work_.progress();
}

bool Driver::spin(const Request& request) {
  for (unsigned idle = 0; !request.done;) {
    const bool moved = step();
    if (request.done) break;
    transport_.flush();
    if (++idle > spins_ + 2 || lock_.wanted()) return false;
    if (!moved) relax();
  }
  return true;
}

bool Driver::wait(Request& request, Clock::duration limit) {
  Clock::time_point now = Clock::now();
  const Clock::time_point end = now + limit;
  Clock::time_point last_move = now;
  for (unsigned idle = 0; !request.done;) {
    const bool moved = step();
    if (request.done) break;
    transport_.flush();
    idle = moved ? 0 : idle + 1;
    if (!moved && idle <= spins_ && !lock_.wanted()) {
      relax();
      continue;
    }
    now = Clock::now();
    if (now >= end) return false;
    if (moved) last_move = now;
    if (request.drowsy || now - last_move > kYieldFor || (!moved && !yields_.pay(now))) {
      request.drowsy = !moved;
      if (request.drowsy) sleep(request, end - now);
    } else if (!moved || lock_.wanted()) {
      give_way(now);
    }
  }
  return true;
}

void Driver::give_way(Clock::time_point now) {
  const bool spread = home_ >= 0 && ++turns_ % kYieldsPerSpread == 0;
  lock_.unlock();
  if (spread) move_to_own_core(static_cast<size_t>(home_));
  sched_yield();
  const Clock::time_point back = Clock::now();
  lock_.lock();
  yields_.count(now, back);
}

void Driver::sleep(Request& request, Clock::duration limit) {
  const bool polls = !std::exchange(polling_, true);
  ++asleep_;
  ++request.sleepers;
  hand_over();
  if (request.done) {
    // Finished by the last look that hand_over took.
  } else if (polls) {
    lock_.unlock();
    transport_.sleep(Sleeper::kCaller, limit);
    lock_.lock();
  } else {
    woken_.wait_for(lock_, limit);
  }
  if (polls) polling_ = false;
  --request.sleepers;
  --asleep_;
  take_over();
}

void Driver::take_over() {
  ++awake_;
  if (declared_.load(std::memory_order_relaxed) && !stopped_) declare(Sleeper::kNobody);
}

void Driver::hand_over() {
  --awake_;
  if (stopped_) return;
  transport_.flush();
  if (awake_ > 0 || (pending_ == 0 && !work_.busy())) return;
  const Sleeper heir = polling_ ? Sleeper::kCaller : Sleeper::kBackground;
  declare(heir);
  if (step()) transport_.wake(heir);
  transport_.flush();
}

void Driver::declare(Sleeper who) {
  declared_.store(who != Sleeper::kNobody);
  transport_.declare(who);
}

void Driver::run_background() {
  Clock::time_point next_tick = Clock::now();
  Clock::time_point last_move;
  while (!stopping_.load()) {
    const Clock::time_point now = Clock::now();
    if (now >= next_tick) {
      next_tick = now + kTick;
      transport_.beat();
      tick_due_.store(true, std::memory_order_relaxed);
    }
    if (!drive_background(now, last_move)) {
      transport_.sleep(Sleeper::kBackground, next_tick - now);
    } else if (lock_.wanted()) {
      sched_yield();
    }
  }
}

// Says whether to go on at once.
bool Driver::drive_background(Clock::time_point now, Clock::time_point& last_move) {
  const std::unique_lock hold(lock_, std::try_to_lock);
  if (!hold) {
    // A holder that has declared a sleeper is on its way out, and may have left the work to us.
    if (!declared_.load()) return false;
    sched_yield();
    return true;
  }
  if (awake_ > 0) return false;
  const bool moved = step();
  transport_.flush();
  if (moved) last_move = now;
  if (!polling_ && (moved || (spins_ > 0 && now - last_move < kBackgroundSpin))) return true;
  ++awake_;
  hand_over();
  return false;
}

}  // namespace ringway
