// The plain case of each blocking call, which a shortcut runs without entering Python.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "bindings/port.hpp"

namespace ringway::python {

enum Parameter : uint8_t { kX, kOp, kRoot, kOut, kExclusive, kDest, kSource, kTag, kParameters };
inline constexpr std::array<const char*, kParameters> kParameterNames = {
    "x", "op", "root", "out", "exclusive", "dest", "source", "tag"};

// Null where none was given.
using Arguments = std::array<PyObject*, kParameters>;

struct PlainCall {
  std::string_view name;
  std::vector<Parameter> parameters;
  size_t positional;
  // An invalid object if the case is not plain. Then nothing has happened.
  nb::object (*run)(Port& port, const Arguments& arguments);
};

const PlainCall* find_plain_call(std::string_view name);

void add_plain_calls(nb::module_& module);

}  // namespace ringway::python
