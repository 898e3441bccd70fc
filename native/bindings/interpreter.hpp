// Helpers for calling into Python and raising its exceptions.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <iterator>
#include <new>
#include <stdexcept>

namespace ringway::python {

namespace nb = nanobind;

// Takes over the new reference that a function of the C API has returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) [[unlikely]] {
    throw nb::python_error();
  }
  return nb::steal(result);
}

// Raises an exception. The format is that of PyUnicode_FromFormat.
template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void fail(PyObject* type, const char* format,
                                                 Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

// Whether an optional argument was left out or is None.
inline bool absent(PyObject* given) { return given == nullptr || given == Py_None; }

// Returns `body()`, which runs Python code. During shutdown, Python ends a daemon thread that asks
// for the GIL by unwinding its stack. This blocks such a thread forever instead, since our callers'
// destructors would free Python objects without the GIL.
template <class Body>
auto run_python(const Body& body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// An attribute of a Python module, which is imported at the first use and then kept.
class Imported {
 public:
  constexpr Imported(const char* module, const char* name) noexcept
      : module_(module), name_(name) {}

  PyObject* get() { return object_ != nullptr ? object_ : load(); }
  template <class... Values>
  [[gnu::noinline]] nb::object operator()(Values&&... values) {
    return run_python([&] { return nb::handle(get())(std::forward<Values>(values)...); });
  }

 private:
  [[gnu::cold, gnu::noinline]] PyObject* load() {
    const nb::object module = checked(run_python([&] { return PyImport_ImportModule(module_); }));
    return object_ = nb::getattr(module, name_).release().ptr();
  }

  const char* module_;
  const char* name_;
  PyObject* object_ = nullptr;
};

// The name of an attribute, which is interned at the first use.
class Name {
 public:
  constexpr explicit Name(const char* text) noexcept : text_(text) {}

  PyObject* get() {
    if (object_ == nullptr) [[unlikely]] {
      object_ = checked(PyUnicode_InternFromString(text_)).release().ptr();
    }
    return object_;
  }
  nb::object read(nb::handle owner) { return checked(PyObject_GetAttr(owner.ptr(), get())); }
  // Calls the owner's method of this name.
  template <class... Values>
  nb::object call(nb::handle owner, const Values&... values) {
    PyObject* const arguments[] = {owner.ptr(), values.ptr()...};
    return checked(PyObject_VectorcallMethod(get(), arguments, std::size(arguments), nullptr));
  }

 private:
  const char* text_;
  PyObject* object_ = nullptr;
};

// Runs the body of a function that Python calls without nanobind. Returns its result as a new
// reference, or null after turning a C++ exception into a Python one.
template <class Body>
PyObject* to_python(const Body& body) noexcept {
  try {
    return run_python(body).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Returns a function that takes METH_FASTCALL | METH_KEYWORDS as the type that PyMethodDef holds.
inline PyCFunction as_method(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t,
                                                   PyObject*)) noexcept {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace ringway::python
