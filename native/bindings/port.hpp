// A group as Python holds it: finds plans, waits without the GIL, and turns faults into errors.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.hpp"

namespace ringway::python {

namespace nb = nanobind;

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

// How many forks lie between the process that loaded this module and this one.
unsigned forks();
void count_forks();

// An engine, and the process that it belongs to. A forked child must leave it alone.
struct Session {
  explicit Session(std::unique_ptr<Engine> engine) : engine(std::move(engine)) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (!ours()) std::ignore = engine.release();
  }

  [[nodiscard]] bool ours() const { return born == forks(); }
  // Raises in a forked child.
  Engine& get() const;

  std::unique_ptr<Engine> engine;
  const unsigned born = forks();
};

// What a request was, for messages about it.
struct Subject {
  Request::Type type;
  Call call{};
  uint32_t number = 0;
  Address address;
  Datatype datatype;  // of a receive's buffer
};

class Port {
 public:
  // ringway.comm has the two callbacks: a Planner and a Reporter.
  Port(std::shared_ptr<Session> session, uint64_t id, const std::vector<Peer>& peers,
       nb::object planner, nb::object reporter);

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] Engine& engine() const { return session_->get(); }
  [[nodiscard]] Context& context() const { return *context_; }

  const Plan& plan_for(const Call& call) {
    return plan_for(call, call.count * element_size(call.dtype));
  }
  const Plan& plan_for(const Call& call, size_t bytes) {
    const std::vector<Table>& by_root = tables_[static_cast<size_t>(call.kind)];
    if (call.root >= by_root.size() || by_root[call.root].empty()) [[unlikely]] {
      make_table(call);
    }
    const Plan* plan = by_root[call.root].data();
    while (bytes > plan->up_to) ++plan;
    return *plan;
  }

  // A blocking call. It raises if the request fails, and then the request is over.
  void run(Request& request, size_t bytes);
  // The same, for a request that has been started.
  void finish(Request& request);
  // Raises at the timeout, or on a signal, but leaves the request as it is.
  void wait(Request& request, double limit, double waited = 0);
  // For one who waits by other means: warns or raises if that is due, and says when it next is.
  double complain(Request& request, double waited);

  double timeout;  // seconds
  // How many collectives this thread has started, on any group.
  static thread_local unsigned collectives_started;

 private:
  using Table = std::vector<Plan>;

  [[gnu::cold]] void make_table(const Call& call);
  double warn(Request& request, double waited);
  bool await(Request& request, double limit, double waited);
  void see_through(Request& request, double waited);
  [[noreturn]] void raise(const Request& request, const Fault& fault, double waited);

  std::shared_ptr<Session> session_;
  std::shared_ptr<Context> context_;
  nb::object planner_;
  nb::object reporter_;
  std::array<std::vector<Table>, kCollectives> tables_;  // by kind, then root
};

// Lets go of the GIL, now or later, until it goes out of scope.
class WithoutGil {
 public:
  explicit WithoutGil(bool now = true) {
    if (now) release();
  }
  ~WithoutGil() {
    if (state_ != nullptr) acquire();
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  void release() {
    if (state_ == nullptr) state_ = PyEval_SaveThread();
  }

 private:
  void acquire();

  PyThreadState* state_ = nullptr;
};

}  // namespace ringway::python
