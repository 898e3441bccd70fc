#include "bindings/shortcut.hpp"

#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <new>
#include <string_view>

#include "bindings/plain.hpp"
#include "bindings/port.hpp"

namespace ringway::python {
namespace {

struct Shortcut {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* dict;
  PyObject* function;
  const PlainCall* plain;  // or null
  bool collective;
};

PyTypeObject* shortcut_type = nullptr;
PyObject* port_name = nullptr;
std::array<PyObject*, kParameters> parameter_names{};

// False if the arguments do not fit the signature.
bool bind(const PlainCall& plain, PyObject* const* args, size_t positional, PyObject* keywords,
          Arguments& arguments) {
  if (positional > plain.positional) return false;
  for (size_t index = 0; index < positional; ++index) {
    arguments[plain.parameters[index]] = args[index];
  }
  const Py_ssize_t count = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
  for (Py_ssize_t index = 0; index < count; ++index) {
    // Names in source code are interned. Any other takes the long way.
    const auto found = std::ranges::find(plain.parameters, PyTuple_GET_ITEM(keywords, index),
                                         [](Parameter which) { return parameter_names[which]; });
    if (found == plain.parameters.end() || arguments[*found] != nullptr) return false;
    arguments[*found] = args[positional + static_cast<size_t>(index)];
  }
  return true;
}

// A group keeps its port for life, so the last one used is held and remembered.
Port* port_of(PyObject* group) {
  static PyObject* last_group = nullptr;
  static Port* last_port = nullptr;
  if (group == last_group) return last_port;
  const nb::object held = nb::steal(PyObject_GetAttr(group, port_name));
  if (!held.is_valid()) return nullptr;
  Port* const port = last_port = nb::inst_ptr<Port>(held);
  Py_XSETREF(last_group, Py_NewRef(group));
  return port;
}

PyObject* call(PyObject* callable, PyObject* const* args, size_t flags, PyObject* keywords) {
  const Shortcut& self = *reinterpret_cast<Shortcut*>(callable);
  const auto count = static_cast<size_t>(PyVectorcall_NARGS(flags));
  if (count == 0) return PyObject_Vectorcall(self.function, args, flags, keywords);
  Port* const found = port_of(args[0]);
  if (found == nullptr) return nullptr;
  Port& port = *found;

  const unsigned started = Port::collectives_started;
  try {
    Arguments arguments{};
    if (self.plain != nullptr && bind(*self.plain, args + 1, count - 1, keywords, arguments)) {
      if (nb::object result = self.plain->run(port, arguments)) return result.release().ptr();
    }
    if (PyObject* result = PyObject_Vectorcall(self.function, args, flags, keywords)) return result;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  if (self.collective && Port::collectives_started == started && port.session().ours()) {
    port.engine().refuse(port.context());
  }
  return nullptr;
}

PyObject* get(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

// Shortcuts are methods of a class, and live as long as the process.
PyTypeObject* make_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, vectorcall), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef getters[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(get)},
                                {Py_tp_members, members},
                                {Py_tp_getset, getters},
                                {}};
  static PyType_Spec spec = {"ringway._engine.Shortcut", sizeof(Shortcut), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  return reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
}

nb::object wrap(const nb::callable& function, bool collective) {
  const nb::object wrapper = nb::steal(PyType_GenericAlloc(shortcut_type, 0));
  if (!wrapper.is_valid()) throw nb::python_error();
  Shortcut& shortcut = *reinterpret_cast<Shortcut*>(wrapper.ptr());
  shortcut.vectorcall = call;
  shortcut.function = function.inc_ref().ptr();
  shortcut.plain = find_plain_call(nb::cast<std::string_view>(function.attr("__name__")));
  shortcut.collective = collective;
  return nb::module_::import_("functools").attr("update_wrapper")(wrapper, function);
}

}  // namespace

void add_shortcuts(nb::module_& module) {
  shortcut_type = make_type();
  if (shortcut_type == nullptr) throw nb::python_error();
  port_name = PyUnicode_InternFromString("_handle");
  std::ranges::transform(kParameterNames, parameter_names.begin(), PyUnicode_InternFromString);
  module.def("collective", [](const nb::callable& method) { return wrap(method, true); });
  module.def("message", [](const nb::callable& method) { return wrap(method, false); });
}

}  // namespace ringway::python
