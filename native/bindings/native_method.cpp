#include "bindings/native_method.hpp"

#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

#include "bindings/group_handle.hpp"
#include "bindings/native_calls.hpp"
#include "bindings/request_object.hpp"

namespace ringway::python {
namespace {

// The parameters of a method after `self`.
struct Signature {
  Arguments defaults{};
  std::array<Parameter, kParameters> order{};
  size_t count = 0;
  size_t positional = 0;  // how many of them may be passed by position
  uint32_t required = 0;  // a bit for each position in `order` that has no default
};

struct NativeMethod {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* dict;
  PyObject* function;
  bool collective;
  const NativeCall* native_call;  // null if the Python function has the body
  Signature signature;
};

PyTypeObject* method_type = nullptr;
PyObject* handle_name = nullptr;
std::array<PyObject*, kParameters> parameter_names{};

Signature read_signature(nb::handle function) {
  const nb::object code = function.attr("__code__");
  const nb::object defaults = function.attr("__defaults__");
  const nb::object keyword_defaults = function.attr("__kwdefaults__");
  Signature signature{.positional = field<size_t>(code, "co_argcount") - 1};
  signature.count = signature.positional + field<size_t>(code, "co_kwonlyargcount");
  const size_t first_default = signature.positional - (defaults.is_none() ? 0 : nb::len(defaults));
  for (size_t index = 0; index < signature.count; ++index) {
    const nb::object name = code.attr("co_varnames")[index + 1];
    const auto* const known = std::ranges::find(parameter_names, name.ptr());
    if (known == parameter_names.end()) fail(PyExc_TypeError, "unknown parameter %R", name.ptr());
    signature.order[index] = static_cast<Parameter>(known - parameter_names.begin());
    PyObject*& value = signature.defaults[signature.order[index]];
    if (index >= signature.positional) {
      if (!keyword_defaults.is_none()) value = PyDict_GetItem(keyword_defaults.ptr(), name.ptr());
    } else if (index >= first_default) {
      value = PyTuple_GET_ITEM(defaults.ptr(), static_cast<Py_ssize_t>(index - first_default));
    }
    Py_XINCREF(value);
    if (value == nullptr) signature.required |= 1U << index;
  }
  return signature;
}

// Returns the position of the parameter with that name, or `signature.count` if there is none.
size_t position_of(const Signature& signature, PyObject* name) {
  // Keyword names in source code are interned, so comparing pointers is nearly always enough.
  for (size_t index = 0; index < signature.count; ++index) {
    if (parameter_names[signature.order[index]] == name) return index;
  }
  for (size_t index = 0; index < signature.count; ++index) {
    if (PyUnicode_Compare(parameter_names[signature.order[index]], name) == 0) return index;
  }
  return signature.count;
}

// Sorts the arguments of a vectorcall by parameter. Returns false if they do not fit the signature.
[[gnu::always_inline]] inline bool bind(const Signature& signature, PyObject* const* args,
                                        size_t positional, PyObject* keywords,
                                        Arguments& arguments) {
  if (positional > signature.positional) return false;
  for (size_t index = 0; index < positional; ++index) {
    arguments[signature.order[index]] = args[index];
  }
  uint32_t bound = (1U << positional) - 1;
  const Py_ssize_t count = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
  for (Py_ssize_t index = 0; index < count; ++index) {
    const size_t position = position_of(signature, PyTuple_GET_ITEM(keywords, index));
    if (position == signature.count || (bound >> position & 1U) != 0) return false;
    bound |= 1U << position;
    arguments[signature.order[position]] = args[positional + static_cast<size_t>(index)];
  }
  return (signature.required & ~bound) == 0;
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

enum class Form : uint8_t { kBlocking, kNonBlocking, kPython };

template <Form kForm>
PyObject* call_method(PyObject* callable, PyObject* const* args, size_t flags, PyObject* keywords) {
  const NativeMethod& self = *reinterpret_cast<NativeMethod*>(callable);
  const auto count = static_cast<size_t>(PyVectorcall_NARGS(flags));
  if (count == 0) return PyErr_Format(PyExc_TypeError, "this method must be called on a group");
  GroupHandle* const handle = handle_of(args[0]);
  if (handle == nullptr) return nullptr;

  const unsigned started = self.collective ? GroupHandle::collectives_started : 0;
  PyObject* const result = to_python([&] {
    Arguments given = self.signature.defaults;
    // For arguments that do not fit, the Python function raises the usual TypeError.
    if (kForm == Form::kPython || !bind(self.signature, args + 1, count - 1, keywords, given)) {
      return nb::steal(PyObject_Vectorcall(self.function, args, flags, keywords));
    }
    if (kForm == Form::kBlocking) {
      Operation operation(*handle);
      self.native_call->prepare(operation, given);
      operation.run();
      return operation.result();
    }
    nb::object request = RequestObject::make(*handle);
    self.native_call->prepare(RequestObject::of(request).operation, given);
    RequestObject::of(request).start(std::array{given[kX], given[kOut]});
    return request;
  });
  if (result == nullptr && self.collective && GroupHandle::collectives_started == started &&
      handle->engine_handle().is_owner()) {
    ++GroupHandle::collectives_started;  // so that an enclosing method does not refuse again
    handle->engine().refuse(handle->context());
  }
  return result;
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

nb::object wrap(const nb::callable& function, vectorcallfunc vectorcall, bool collective,
                const NativeCall* native_call) {
  const nb::object wrapper = checked(PyType_GenericAlloc(method_type, 0));
  NativeMethod& method = *reinterpret_cast<NativeMethod*>(wrapper.ptr());
  method.vectorcall = vectorcall;
  method.function = function.inc_ref().ptr();
  method.collective = collective;
  method.native_call = native_call;
  if (native_call != nullptr) method.signature = read_signature(function);
  return nb::module_::import_("functools").attr("update_wrapper")(wrapper, function);
}

nb::object wrap_native(const nb::callable& function) {
  const nb::object held = function.attr("__name__");
  auto name = nb::cast<std::string_view>(held);
  const bool blocking = !name.starts_with('i');
  name.remove_prefix(blocking ? 0 : 1);
  for (const auto& [calls, collective] :
       {std::pair(collective_calls(), true), std::pair(object_collective_calls(), true),
        std::pair(message_calls(), false), std::pair(object_message_calls(), false)}) {
    const auto found = std::ranges::find(calls, name, &NativeCall::name);
    if (found == calls.end()) continue;
    return wrap(function, blocking ? call_method<Form::kBlocking> : call_method<Form::kNonBlocking>,
                collective, &*found);
  }
  fail(PyExc_TypeError, "there is no native call for %R", held.ptr());
}

}  // namespace

void add_native_methods(nb::module_& module) {
  method_type = make_type();
  if (method_type == nullptr) throw nb::python_error();
  handle_name = PyUnicode_InternFromString("_handle");
  std::ranges::transform(kParameterNames, parameter_names.begin(), PyUnicode_InternFromString);
  module.def("native", wrap_native);
  module.def("collective", [](const nb::callable& method) {
    return wrap(method, call_method<Form::kPython>, true, nullptr);
  });
}

}  // namespace ringway::python
