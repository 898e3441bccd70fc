// What travels between ranks: a 32-byte header and a payload.
#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "engine/elements.hpp"

namespace ringway {

// A process of the job. Unlike a rank, it means the same in every group.
using Peer = int32_t;

// The first eleven are ringway.plans.Collective.
enum class Kind : uint8_t {
  kBarrier,
  kAllreduce,
  kReduce,
  kScan,
  kExscan,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kReduceScatter,
  kAlltoall,
  kRefused,    // the call raised before it began, and still used up its number
  kForgotten,  // too long ago to be in the history
  kOmitted,    // the rank closed the group without making the call
};
inline constexpr size_t kCollectives = 11;

constexpr bool reduces(Kind kind) {
  return (kind >= Kind::kAllreduce && kind <= Kind::kExscan) || kind == Kind::kReduceScatter;
}

// In these a rank knows only the sizes of its own frames, so counts are compared pair by pair.
constexpr bool is_pairwise(Kind kind) {
  return kind == Kind::kGather || kind == Kind::kScatter || kind == Kind::kAlltoall;
}

// The arguments of a collective on which its ranks must agree.
struct Call {
  uint64_t count;        // elements in all blocks; in a pairwise frame, in that pair's block
  uint32_t digest : 31;  // of the rest: uneven counts, an opaque dtype, or an internal purpose
  bool uneven : 1;       // whether counts were given; only for showing the call
  uint32_t root : 20;
  Kind kind : 4;
  Op op : 3;
  Dtype dtype : 5;
};
static_assert(sizeof(Call) == 16);

inline bool operator==(const Call& a, const Call& b) {
  return std::bit_cast<__uint128_t>(a) == std::bit_cast<__uint128_t>(b);
}

// An empty part agrees with any dtype. Where a rank's own part is empty in a pairwise call, the
// frames that carry data are still compared, each with its own count.
constexpr bool agree_on_elements(const Call& a, const Call& b) {
  if (a.dtype == b.dtype && a.digest == b.digest) [[likely]] {
    return true;
  }
  const bool empty = a.count == 0 || b.count == 0;
  if (a.digest != b.digest) return empty && (a.dtype == kOpaque || b.dtype == kOpaque);
  return empty || a.dtype == kUntyped || b.dtype == kUntyped;
}

constexpr bool agree(const Call& a, const Call& b) {
  return a.kind == b.kind && a.op == b.op && a.root == b.root &&
         (a.count == b.count || is_pairwise(a.kind)) && agree_on_elements(a, b);
}

// Whether collective `a` comes before `b`. The numbers wrap.
constexpr bool before(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b) < 0; }

enum class FrameType : uint8_t {
  // Collectives
  kBlocks,  // one segment of some blocks
  kCredit,  // nothing but the header's credit
  // Messages
  kEager,   // an envelope and the start of its payload; the rest follows unasked
  kOffer,   // an envelope whose payload waits with the sender, perhaps with a loan
  kGrant,   // send the payload of that offer
  kChunk,   // the next piece of a payload
  kTaken,   // the payload of that offer has been read
  kDtype,   // the payload names the opaque dtype of the group's next messages from this sender
  kRefund,  // so many bytes of eager messages have been received
  // The group's health
  kInquiry,   // "I have waited long in this call. Where are you?"
  kReport,    // the answer: how many collectives the sender has called, and finished
  kFarewell,  // the sender will make no more calls on the group
  kRevoke,    // the payload is a Fault
  // The job's health
  kObituary,  // peer `number` has failed: `lane` is its Presence, and the payload its last words
  kNote,      // a piece of a note of the membership protocol; `number` is 1 if more follow
};

// Bytes in a payload. Every transport must carry this many.
inline constexpr size_t kLargestFrame = size_t{8} << 20;

struct Envelope {
  uint64_t size;
  uint64_t id;  // the sender's name for the message
};

struct Header {
  uint64_t context = 0;  // the group, and so its epoch
  uint32_t number = 0;   // of the collective, or the message's tag
  FrameType type = FrameType::kBlocks;
  uint8_t lane = 0;  // of the collective, or the message's channel
  union {
    uint16_t credit = 0;  // for frames that came the other way on this lane and were consumed
    Dtype dtype;          // of the message
  };
  union {
    Call call{};
    Envelope envelope;
    uint32_t finished;  // in a report
  };
};
static_assert(sizeof(Header) == 32);

// Permission to read the sender's memory. The reader also reads the guard, after the data: a
// lender that gives up clears it, so that memory it has reused is never taken for data.
struct Loan {
  uint64_t address;
  uint64_t guard_address;
  uint64_t guard;
};

inline Loan lend(const std::byte* data, const uint64_t& guard) {
  return {std::bit_cast<uint64_t>(data), std::bit_cast<uint64_t>(&guard), guard};
}

// An exchange, so that later writes to the lent memory cannot overtake it.
inline void withdraw_loan(uint64_t& guard) { std::atomic_ref(guard).exchange(0); }

}  // namespace ringway
