// The arguments of Group's methods, and the checks of those that are not buffers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "bindings/interpreter.hpp"
#include "bindings/operation.hpp"

namespace ringway::python {

// clang-format off
enum Parameter : uint8_t {
  kX, kOut, kOp, kRoot, kExclusive, kCounts, kSendCounts, kRecvCounts, kDest, kSource, kTag,
  kRecvTag, kObj, kObjs, kFunction, kStatus, kWait, kObjects, kPurpose, kParameters,
};
inline constexpr std::array<const char*, kParameters> kParameterNames = {
  "x", "out", "op", "root", "exclusive", "counts", "send_counts", "recv_counts", "dest", "source",
  "tag", "recv_tag", "obj", "objs", "function", "status", "wait", "objects", "purpose",
};
// clang-format on

// The arguments of a call or their defaults, by Parameter. One that the method lacks is null.
using Arguments = std::array<PyObject*, kParameters>;

// ringway.NO_RANK: the peer of a message call that does nothing.
inline constexpr int32_t kNoRank = INT32_MIN;

// Each of these returns the checked value, or raises an error that names the parameter.
int32_t read_rank(const Operation& operation, const Arguments& given, Parameter which);
// Like `read_rank`, but also takes kNoRank. A source of None becomes kAny.
int32_t read_peer(const Operation& operation, const Arguments& given, Parameter which);
int32_t read_tag(const Arguments& given, Parameter which);
bool read_flag(const Arguments& given, Parameter which);
// Returns the running sums, from 0, of a sequence that has one count for each rank.
Bounds read_counts(const Operation& operation, const Arguments& given, Parameter which);

// Raises if `given` is a mapping or a set, whose order says nothing about ranks.
void require_order(PyObject* given, const char* name);

}  // namespace ringway::python
