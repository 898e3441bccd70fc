// A call in progress. Its owner keeps it, and its buffers, alive and in place until it is done.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "engine/fault.hpp"
#include "engine/unpacker.hpp"

namespace ringway {

struct Context;

struct Free {
  void operator()(std::byte* bytes) const { std::free(bytes); }
};
using Bytes = std::unique_ptr<std::byte[], Free>;

// Null only if there is no memory, also for a size of zero.
inline Bytes allocate(size_t size) { return Bytes(static_cast<std::byte*>(std::malloc(size + 1))); }

struct Request {
  enum class Type : uint8_t { kCollective, kSend, kReceive, kClosing };

  Request(Type type, Context& context) : context(context), type(type) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  Context& context;
  const Type type;
  bool done = false;
  bool drowsy = false;  // the wait for it has got as far as sleeping
  int sleepers = 0;
  int notify = -1;               // an eventfd to signal when it is done
  Unpacker* unpacker = nullptr;  // if the output is only a copy of the caller's arrays
  FaultPtr fault;

 protected:
  ~Request() = default;
};

// Leaving a group: done when all that this rank owes the others has been delivered.
struct Closing final : Request {
  explicit Closing(Context& context) : Request(Type::kClosing, context) {}

  bool said_farewell = false;
};

}  // namespace ringway
