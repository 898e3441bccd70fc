// NumPy's C API, shared by the files of the bindings. module.cpp imports it.
#pragma once

#include <Python.h>

#define PY_ARRAY_UNIQUE_SYMBOL ringway_numpy_api
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#ifndef RINGWAY_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
