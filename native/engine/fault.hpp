// Why a request failed. The engine gives the facts; Python words them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/frame.hpp"

namespace ringway {

enum class Cause : uint8_t {
  kMismatch,     // `witness` and `ranks[0]` made different `calls`
  kCrashed,      // `ranks` ended without a word,
  kVanished,     //   or refuse connections,
  kRaised,       //   or ended with an exception,
  kSilent,       //   or stopped beating,
  kLeft,         //   or exited or closed the group while they were still needed,
  kInterrupted,  //   or left a call half done
  kDeadline,     // `witness` would wait no longer for `ranks`
  kUnreachable,  // `witness` has no working path to `ranks`
  kNoMemory,     // `ranks[0]` could not allocate `sizes[0]` bytes for a message
  kEvicted,      // this process has been fenced
  kClosed,       // this rank closed the group
  kCancelled,
  // A message of `sizes[0]` bytes from `ranks[0]` did not suit a buffer of `sizes[1]`:
  kTooLong,
  kTooShort,
  kWrongDtype,  // the message's is `calls[0].dtype`, or if that is opaque, `text`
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
  std::string text;  // what `ranks[0]` raised, or why it cannot be reached

  [[nodiscard]] std::vector<std::byte> encode() const {
    const size_t count = ranks.size();
    std::vector<std::byte> bytes(sizeof facts + sizeof count + std::span(ranks).size_bytes() +
                                 text.size());
    auto end = bytes.begin();
    const auto add = [&](auto values) { end = std::ranges::copy(std::as_bytes(values), end).out; };
    add(std::span(&facts, 1));
    add(std::span(&count, 1));
    add(std::span(ranks));
    add(std::span(text));
    return bytes;
  }

  static Fault decode(std::span<const std::byte> bytes) {
    const auto take = [&](auto values) {
      std::ranges::copy(bytes.first(values.size_bytes()), std::as_writable_bytes(values).begin());
      bytes = bytes.subspan(values.size_bytes());
    };
    Fault fault;
    size_t count = 0;
    take(std::span(&fault.facts, 1));
    take(std::span(&count, 1));
    fault.ranks.resize(count);
    take(std::span(fault.ranks));
    fault.text.resize(bytes.size());
    take(std::span(fault.text));
    return fault;
  }
};

using FaultPtr = std::shared_ptr<const Fault>;

inline FaultPtr make_fault(const Facts& facts, std::vector<int32_t> ranks = {},
                           std::string text = {}) {
  return std::make_shared<const Fault>(Fault{facts, std::move(ranks), std::move(text)});
}

}  // namespace ringway
