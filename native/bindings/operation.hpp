// A request that Python has prepared, and the objects whose memory it uses.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "bindings/port.hpp"

namespace ringway::python {

class Operation {
 public:
  // `owners` keeps the port and the buffers alive.
  template <class T, class... Arguments>
  Operation(std::in_place_type_t<T> type, Port& port, nb::object owners, size_t bytes,
            Arguments&&... arguments)
      : port_(port),
        owners_(std::move(owners)),
        bytes_(bytes),
        request_(type, port.context(), std::forward<Arguments>(arguments)...) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() { abandon(); }  // NOLINT(bugprone-exception-escape): better than a dangling request

  template <class T>
  T& as() {
    return std::get<T>(request_);
  }

  // Has the result copied on into these views, which `owner` keeps alive. Call it before `start`.
  void unpack(const std::byte* source, std::vector<StridedView> views, const nb::object& owner) {
    owners_ = nb::make_tuple(owners_, owner);
    request().unpacker = &unpacker_.emplace(source, std::move(views));
  }

  // Says whether it is done already.
  bool start() { return begin() ? port_.engine().start(request()) : poll(); }
  void run() {
    if (begin()) {
      port_.run(request(), bytes_);
    } else {
      port_.finish(request());
    }
  }
  void wait(std::optional<double> timeout) {
    port_.wait(request(), timeout.value_or(port_.timeout));
  }
  double complain(double waited) { return port_.complain(request(), waited); }
  bool succeeded() { return poll() && !request().fault; }
  // Why it has failed, if that is a mistake in the program that no other call would report.
  std::optional<Cause> mistake() {
    if (!poll() || !request().fault) return std::nullopt;
    const Cause cause = request().fault->facts.cause;
    const bool omitted = cause == Cause::kLeft && std::holds_alternative<Collective>(request_);
    const bool unsuitable =
        cause == Cause::kTooLong || cause == Cause::kTooShort || cause == Cause::kWrongDtype;
    return omitted || unsuitable ? std::optional(cause) : std::nullopt;
  }
  bool poll() { return port_.engine().poll(request()); }
  bool notify(int eventfd) { return port_.engine().notify(request(), eventfd); }
  bool cancel() { return port_.engine().cancel(as<Receive>()); }
  void abandon() {
    if (started_ && port_.session().ours()) {
      port_.session().engine->abandon(request(), Cause::kInterrupted);
    }
  }

  std::vector<size_t> input_bounds;
  std::vector<size_t> output_bounds;

 private:
  Request& request() {
    return std::visit([](Request& any) -> Request& { return any; }, request_);
  }
  bool begin() {
    if (std::exchange(started_, true)) return false;
    if (std::holds_alternative<Collective>(request_)) ++Port::collectives_started;
    return true;
  }

  Port& port_;
  nb::object owners_;
  size_t bytes_;
  std::optional<Unpacker> unpacker_;
  std::variant<Collective, Send, Receive, Closing> request_;
  bool started_ = false;
};

}  // namespace ringway::python
