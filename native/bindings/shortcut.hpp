// A native front for the methods of Group, since a Python frame costs as much as a small allreduce.
//
// A shortcut runs the plain case itself: contiguous NumPy arrays of a numeric dtype, without
// counts. It raises no errors about arguments. Anything else, right or wrong, goes to the Python
// method that it wraps. If that is a collective and raises before it starts, the shortcut records
// the refusal.
#pragma once

#include <nanobind/nanobind.h>

namespace ringway::python {

void add_shortcuts(nanobind::module_& module);

}  // namespace ringway::python
