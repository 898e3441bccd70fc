// A NativeMethod stands in for a method of Group, because a Python frame costs as much as a small
// allreduce.
//
// The decorator `native` takes the signature, the defaults and the docstring from a Python method
// without a body, and runs the NativeCall of that name (native_calls.hpp). The decorator
// `collective` runs the Python method itself. With either, a collective that raises before it
// starts uses up its number through Engine::refuse.
#pragma once

#include <nanobind/nanobind.h>

namespace ringway::python {

void add_native_methods(nanobind::module_& module);

}  // namespace ringway::python
