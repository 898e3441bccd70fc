// Why a request failed. The engine gives the facts; Python words them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/frame.hpp"

namespace ringway {

enum class Cause : uint8_t {
  kMismatch,     // `witness` and `ranks[0]` made different `calls`
  kCrashed,      // `ranks` ended without a word,
  kRaised,       //   or with an exception,
  kSilent,       //   or stopped beating,
  kLeft,         //   or exited or closed the group while they were still needed,
  kInterrupted,  //   or left a call half done
  kDeadline,     // `witness` would wait no longer for `ranks`
  kNoMemory,     // `ranks[0]` could not allocate `sizes[0]` bytes for a message
  kEvicted,      // this process has been fenced
  kClosed,       // this rank closed the group
  kCancelled,
  kTooLong,  // a message of `sizes[0]` bytes from `ranks[0]` met a buffer of `sizes[1]`
};

struct Facts {
  Cause cause = Cause::kClosed;
  int32_t witness = 0;
  uint32_t number = 0;  // of the collective
  Call calls[2] = {};
  uint64_t sizes[2] = {};
};

// Ranks are the group's own.
struct Fault {
  Facts facts;
  std::vector<int32_t> ranks;

  [[nodiscard]] std::vector<std::byte> encode() const {
    std::vector<std::byte> bytes(sizeof facts + ranks.size() * sizeof(int32_t));
    std::memcpy(bytes.data(), &facts, sizeof facts);
    if (!ranks.empty()) {
      std::memcpy(&bytes[sizeof facts], ranks.data(), bytes.size() - sizeof facts);
    }
    return bytes;
  }

  static Fault decode(std::span<const std::byte> bytes) {
    Fault fault{{}, std::vector<int32_t>((bytes.size() - sizeof facts) / sizeof(int32_t))};
    std::memcpy(&fault.facts, bytes.data(), sizeof facts);
    if (!fault.ranks.empty()) {
      std::memcpy(fault.ranks.data(), &bytes[sizeof facts], bytes.size() - sizeof facts);
    }
    return fault;
  }
};

using FaultPtr = std::shared_ptr<const Fault>;

inline FaultPtr make_fault(const Facts& facts, std::vector<int32_t> ranks = {}) {
  return std::make_shared<const Fault>(Fault{facts, std::move(ranks)});
}

}  // namespace ringway
