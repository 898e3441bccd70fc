// ringway.wait_any and ringway.wait_all.
#pragma once

#include <nanobind/nanobind.h>

namespace ringway::python {

void add_waits(nanobind::module_& module);

}  // namespace ringway::python
