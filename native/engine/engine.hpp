// One process's end of a job: its groups, and the requests that are under way on them.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/collective.hpp"
#include "engine/config.hpp"
#include "engine/context.hpp"
#include "engine/driver.hpp"
#include "engine/express.hpp"
#include "engine/messages.hpp"
#include "engine/newsdesk.hpp"
#include "engine/outbox.hpp"
#include "engine/porch.hpp"
#include "engine/roster.hpp"
#include "engine/runner.hpp"
#include "engine/transport.hpp"
#include "engine/watch.hpp"

namespace ringway {

// Any thread may call anything. Only `run`, `wait` and `stop` block.
class Engine final : Sink, Work {
 public:
  Engine(const Config& config, std::unique_ptr<Transport> transport);
  ~Engine();

  [[nodiscard]] const Config& config() const { return config_; }

  // Frames for a group that is not open are dropped, so all members open it before any uses it,
  // or else `expect` it.
  std::shared_ptr<Context> open(uint64_t id, const std::vector<Peer>& peers);

  // These say whether the request is done.
  bool start(Request& request);
  // Starts it and spins for some microseconds. If that is not enough, calls `slow` and waits.
  template <class Slow>
  bool run(Request& request, const Slow& slow, Clock::duration limit) {
    const Driver::Visit visit(driver_);
    if (run_express(request)) return true;
    admit(request);
    if (driver_.spin(request)) return true;
    slow();
    return driver_.wait(request, limit);
  }
  bool poll(Request& request);
  bool wait(Request& request, Clock::duration limit);
  // Has the request signal an eventfd when it is done.
  bool notify(Request& request, int eventfd);
  // Says whether the receive had no message yet, and so is now cancelled.
  bool cancel(Receive& receive);
  // Ends a request that its caller gives up on. If peers would be left waiting, so does its group.
  void abandon(Request& request, Cause why);
  // The ranks that a request is waiting for, as far as is known.
  std::vector<int32_t> awaited(Request& request);

  // Uses up a collective's number for a call that raised, so that the next is not paired with it.
  void refuse(Context& context);
  // For a call of several requests that was left between two of them.
  void interrupt(Context& context);
  // The ways to a far peer. Asking counts as a use, so it has them dialled.
  std::vector<Path> paths(Peer peer);

  // For the membership protocol.
  void subscribe(int eventfd);
  std::vector<News> take_news();
  // If `about` is revoked, the peer hears that first.
  void tell(Peer peer, std::string_view note, Context* about);
  // While this is on, frames are read as they come, and not only at the next tick.
  void heed(bool on);
  Verdict verdict(Context& context);
  // Revokes the group if it has lost a member, though no call has needed that one yet.
  void revoke_if_doomed(Context& context);
  // Keeps the frames for a group until it is opened, or is no longer expected.
  void expect(uint64_t id, bool expected);
  void welcome(Peer peer, uint16_t port);
  void drop(Peer peer);
  bool evicted();

  // Leaves the job. Requests that are still pending fail.
  void stop(Presence how, std::string_view last_words);

 private:
  void on_frame(Peer from, const Header& header, Payload payload) override;
  bool progress() override;
  [[nodiscard]] bool busy() const override;
  void tick(double elapsed) override;

  Context* find(uint64_t id);
  // Says whether the request is done. If not, it must be admitted, begun or not.
  bool run_express(Request& request);
  void admit(Request& request);
  void enqueue(Collective& collective);
  void activate(Context& context);
  bool advance(Context& context);
  bool advance_running(Context& context);
  void conclude(Collective& collective);
  bool advance_closing(Context& context);
  std::vector<int32_t> awaited_by(Request& request);
  // Fails all that is pending on the group, and all that comes later.
  void fail(Context& context, const FaultPtr& fault);
  // The same, on every member.
  void revoke(Context& context, const FaultPtr& fault);

  const Config config_;
  std::unique_ptr<Transport> transport_;
  Driver driver_;
  Outbox outbox_;
  Runner runner_;
  Express express_;
  Messages messages_;
  Roster roster_;
  Watch watch_;
  Newsdesk newsdesk_;
  Porch porch_;

  std::unordered_map<uint64_t, std::shared_ptr<Context>> contexts_;  // open, and not revoked
  Context* recent_ = nullptr;
  std::vector<std::shared_ptr<Context>> active_;  // they may have a collective, or be closing
  bool heeding_ = false;
  bool evicted_ = false;  // and has published that
  bool stopped_ = false;
  std::mutex stopping_;
};

}  // namespace ringway
