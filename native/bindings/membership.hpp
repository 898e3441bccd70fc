// The part of ringway._engine that the membership protocol uses.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/group_handle.hpp"

namespace ringway::python {

void add_membership(nb::module_& module, nb::class_<EngineHandle>& engine,
                    nb::class_<GroupHandle>& handle);

}  // namespace ringway::python
