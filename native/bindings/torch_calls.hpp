// TorchCalls runs the calls of the PyTorch backend. src/ringway/torch/group.py passes them on.
#pragma once

#include <nanobind/nanobind.h>

namespace ringway::python::torch {

void add_torch_calls(nanobind::module_& module);

}  // namespace ringway::python::torch
