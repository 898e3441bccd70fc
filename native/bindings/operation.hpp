// An Operation is a request as Python holds it. It keeps the Python objects alive whose memory the
// request uses, and abandons the request if it is destroyed before the request is done.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "bindings/group_handle.hpp"

namespace ringway::python {

class Operation {
 public:
  // `owners` keeps the group's handle and the buffers alive.
  template <class T, class... Arguments>
  Operation(std::in_place_type_t<T> type, GroupHandle& handle, nb::object owners, size_t bytes,
            Arguments&&... arguments)
      : handle_(handle),
        owners_(std::move(owners)),
        bytes_(bytes),
        request_(type, handle.context(), std::forward<Arguments>(arguments)...) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() { abandon(); }  // NOLINT(bugprone-exception-escape): better than a dangling request

  template <class T>
  T& as() {
    return std::get<T>(request_);
  }

  // Makes the engine copy the result into these views, which `owner` keeps alive. Call it before
  // `start`.
  void unpack(const std::byte* source, std::vector<StridedView> views, const nb::object& owner) {
    owners_ = nb::make_tuple(owners_, owner);
    request().unpacker = &unpacker_.emplace(source, std::move(views));
  }

  // Starts the request, and returns whether it is already done.
  bool start() { return begin() ? handle_.engine().start(request()) : poll(); }
  void run() {
    if (begin()) {
      handle_.run(request(), bytes_);
    } else {
      handle_.finish(request());
    }
  }
  void wait(std::optional<double> timeout) {
    handle_.wait(request(), timeout.value_or(handle_.timeout));
  }
  double check_timeout(double waited) { return handle_.check_timeout(request(), waited); }
  bool succeeded() { return poll() && !request().fault; }
  // Returns the cause of a failure that is an error in the user's program and that no other call
  // would report.
  std::optional<Cause> usage_error() {
    if (!poll() || !request().fault) return std::nullopt;
    const Cause cause = request().fault->info.cause;
    const bool omitted = cause == Cause::kLeft && std::holds_alternative<Collective>(request_);
    const bool unsuitable =
        cause == Cause::kTooLong || cause == Cause::kTooShort || cause == Cause::kWrongDtype;
    return omitted || unsuitable ? std::optional(cause) : std::nullopt;
  }
  bool poll() { return handle_.engine().poll(request()); }
  bool notify(int eventfd) { return handle_.engine().notify(request(), eventfd); }
  bool cancel() { return handle_.engine().cancel(as<Receive>()); }
  void abandon() {
    if (started_ && handle_.engine_handle().is_owner()) {
      handle_.engine_handle().engine->abandon(request(), Cause::kInterrupted);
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
    if (std::holds_alternative<Collective>(request_)) ++GroupHandle::collectives_started;
    return true;
  }

  GroupHandle& handle_;
  nb::object owners_;
  size_t bytes_;
  std::optional<Unpacker> unpacker_;
  std::variant<Collective, Send, Receive, Closing> request_;
  bool started_ = false;
};

}  // namespace ringway::python
