// A NativeMethod wraps a method of Group, because a Python frame costs as much as a small
// allreduce.
//
// It runs the common case itself, through native_calls.hpp: contiguous NumPy arrays of a numeric
// dtype, without counts. It raises no errors about arguments. Every other call, valid or not, goes
// to the wrapped Python method. If that method is a collective and raises before the collective
// starts, the wrapper calls Engine::refuse.
#pragma once

#include <nanobind/nanobind.h>

namespace ringway::python {

void add_native_methods(nanobind::module_& module);

}  // namespace ringway::python
