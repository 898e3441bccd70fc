#include "bindings/operation.hpp"

#include <algorithm>

namespace ringway::python {
namespace {

// The size by which a call's plan is chosen, which must be the same on all ranks.
size_t planned_bytes(const Call& call, const Bounds& bounds) {
  // A rank whose part is empty may not know the dtype, so all ranks assume a typical element size.
  const bool may_be_untyped = call.kind == Kind::kAllgather && call.dtype != kOpaque &&
                              std::ranges::adjacent_find(bounds) != bounds.end();
  return call.count * (may_be_untyped ? sizeof(double) : element_size(call.dtype));
}

}  // namespace

Collective& Operation::set_collective(Call call, std::byte* input, std::byte* output) {
  const Bounds& received = output_bounds.empty() ? input_bounds : output_bounds;
  call.uneven = !input_bounds.empty();
  const size_t count = call.uneven ? std::max(input_bounds.back(), received.back()) : call.count;
  auto& request = set<Collective>(count * element_size(call.dtype),
                                  handle.plan_for(call, planned_bytes(call, input_bounds)), call);
  request.input.base = input;
  request.input.bounds = input_bounds;
  request.output.base = output;
  request.output.bounds = received;
  return request;
}

[[gnu::noinline]] void Operation::run_both(Operation& send, Operation& receive) {
  if (send.request_ != nullptr && receive.request_ != nullptr) {
    send.begin();
    receive.begin();
    send.handle.run(*send.request_, *receive.request_, send.bytes_ + receive.bytes_);
    send.done_ = receive.done_ = true;
  } else {
    send.run();
    receive.run();
  }
}

std::optional<Cause> Operation::usage_error() {
  if (!poll() || !failed()) return std::nullopt;
  const Cause cause = request_->fault->info.cause;
  const bool omitted = cause == Cause::kLeft && request_->type == Request::Type::kCollective;
  const bool unsuitable =
      cause == Cause::kTooLong || cause == Cause::kTooShort || cause == Cause::kWrongDtype;
  return omitted || unsuitable ? std::optional(cause) : std::nullopt;
}

int Operation::traverse(visitproc visit, void* arg) const {
  Py_VISIT(value.ptr());
  for (const nb::object& owner : kept_) Py_VISIT(owner.ptr());
  return 0;
}

}  // namespace ringway::python
