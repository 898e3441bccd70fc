// Native implementations of the common case of each blocking method of Group. A NativeMethod looks
// one up by the method's name, and tries it before the Python body.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "bindings/group_handle.hpp"

namespace ringway::python {

enum Parameter : uint8_t { kX, kOp, kRoot, kOut, kExclusive, kDest, kSource, kTag, kParameters };
inline constexpr std::array<const char*, kParameters> kParameterNames = {
    "x", "op", "root", "out", "exclusive", "dest", "source", "tag"};

// The arguments of a call, by Parameter. An argument that was not given is null.
using Arguments = std::array<PyObject*, kParameters>;

struct NativeCall {
  std::string_view name;
  std::vector<Parameter> parameters;
  // How many of the parameters may be passed by position.
  size_t positional;
  // Runs the call. For any but the common case, it does nothing and returns an invalid object.
  nb::object (*run)(GroupHandle& handle, const Arguments& arguments);
};

// Returns null if the method has no native implementation.
const NativeCall* find_native_call(std::string_view name);

void add_native_calls(nb::module_& module);

}  // namespace ringway::python
