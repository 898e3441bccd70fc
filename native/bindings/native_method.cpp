#include "bindings/native_method.hpp"

#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <new>
#include <string_view>

#include "bindings/group_handle.hpp"
#include "bindings/native_calls.hpp"

namespace ringway::python {
namespace {

struct NativeMethod {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* dict;
  PyObject* function;
  const NativeCall* native_call;  // null if the method has no native implementation
  bool collective;
};

PyTypeObject* method_type = nullptr;
PyObject* handle_name = nullptr;
std::array<PyObject*, kParameters> parameter_names{};

// Sorts the arguments of a vectorcall by parameter. Returns false if they do not fit the signature.
bool bind(const NativeCall& native_call, PyObject* const* args, size_t positional,
          PyObject* keywords, Arguments& arguments) {
  if (positional > native_call.positional) return false;
  for (size_t index = 0; index < positional; ++index) {
    arguments[native_call.parameters[index]] = args[index];
  }
  const Py_ssize_t count = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
  for (Py_ssize_t index = 0; index < count; ++index) {
    // Keyword names in source code are interned, so comparing pointers is enough. Any other name
    // falls back to the Python method.
    const auto found = std::ranges::find(native_call.parameters, PyTuple_GET_ITEM(keywords, index),
                                         [](Parameter which) { return parameter_names[which]; });
    if (found == native_call.parameters.end() || arguments[*found] != nullptr) return false;
    arguments[*found] = args[positional + static_cast<size_t>(index)];
  }
  return true;
}

// Returns `group._handle`. A group never changes its handle, so the last result is cached, together
// with a reference to its group.
GroupHandle* handle_of(PyObject* group) {
  static PyObject* last_group = nullptr;
  static GroupHandle* last_handle = nullptr;
  if (group == last_group) return last_handle;
  const nb::object held = nb::steal(PyObject_GetAttr(group, handle_name));
  if (!held.is_valid()) return nullptr;
  GroupHandle* const handle = last_handle = nb::inst_ptr<GroupHandle>(held);
  Py_XSETREF(last_group, Py_NewRef(group));
  return handle;
}

PyObject* call(PyObject* callable, PyObject* const* args, size_t flags, PyObject* keywords) {
  const NativeMethod& self = *reinterpret_cast<NativeMethod*>(callable);
  const auto count = static_cast<size_t>(PyVectorcall_NARGS(flags));
  if (count == 0) return PyObject_Vectorcall(self.function, args, flags, keywords);
  GroupHandle* const found = handle_of(args[0]);
  if (found == nullptr) return nullptr;
  GroupHandle& handle = *found;

  const unsigned started = GroupHandle::collectives_started;
  try {
    Arguments arguments{};
    if (self.native_call != nullptr &&
        bind(*self.native_call, args + 1, count - 1, keywords, arguments)) {
      if (nb::object result = self.native_call->run(handle, arguments))
        return result.release().ptr();
    }
    if (PyObject* result = PyObject_Vectorcall(self.function, args, flags, keywords)) return result;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  if (self.collective && GroupHandle::collectives_started == started &&
      handle.engine_handle().is_owner()) {
    handle.engine().refuse(handle.context());
  }
  return nullptr;
}

PyObject* get(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

// Makes the type. Its instances are methods of a class and live as long as the process, so they
// need no destructor.
PyTypeObject* make_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(NativeMethod, vectorcall), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(NativeMethod, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef getters[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(get)},
                                {Py_tp_members, members},
                                {Py_tp_getset, getters},
                                {}};
  static PyType_Spec spec = {"ringway._engine.NativeMethod", sizeof(NativeMethod), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  return reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
}

nb::object wrap(const nb::callable& function, bool collective) {
  const nb::object wrapper = nb::steal(PyType_GenericAlloc(method_type, 0));
  if (!wrapper.is_valid()) throw nb::python_error();
  NativeMethod& method = *reinterpret_cast<NativeMethod*>(wrapper.ptr());
  method.vectorcall = call;
  method.function = function.inc_ref().ptr();
  method.native_call = find_native_call(nb::cast<std::string_view>(function.attr("__name__")));
  method.collective = collective;
  return nb::module_::import_("functools").attr("update_wrapper")(wrapper, function);
}

}  // namespace

void add_native_methods(nb::module_& module) {
  method_type = make_type();
  if (method_type == nullptr) throw nb::python_error();
  handle_name = PyUnicode_InternFromString("_handle");
  std::ranges::transform(kParameterNames, parameter_names.begin(), PyUnicode_InternFromString);
  module.def("collective", [](const nb::callable& method) { return wrap(method, true); });
  module.def("message", [](const nb::callable& method) { return wrap(method, false); });
}

}  // namespace ringway::python
