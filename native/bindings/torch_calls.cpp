#include "bindings/torch_calls.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "bindings/messages.hpp"
#include "bindings/native_calls.hpp"
#include "bindings/request_object.hpp"
#include "bindings/tensors.hpp"

namespace ringway::python::torch {
namespace {

constexpr const char* kDtypesModule = "ringway.torch.dtypes";
constexpr const char* kWorkModule = "ringway.torch.work";

Tensors only(const Tensor& tensor) { return {&tensor, 1}; }

// A value that is too large is clipped.
Py_ssize_t read_int(nb::handle given, const char* name) {
  if (PyIndex_Check(given.ptr()) == 0) {
    fail(PyExc_TypeError, "%s must be an integer, not %R", name, given.ptr());
  }
  const Py_ssize_t value = PyNumber_AsSsize_t(given.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

int32_t read_tag(nb::handle given) {
  const Py_ssize_t tag = read_int(given, "tag");
  if (tag >= 0 && tag <= INT32_MAX) return static_cast<int32_t>(tag);
  fail(PyExc_ValueError, "tag=%S is not between 0 and %d", given.ptr(), INT32_MAX);
}

Call describe(Kind kind, const ElementType& type, size_t count, int32_t root = 0) {
  return Call{.count = count * type.scale,
              .digest = type.digest & 0x7fffffffU,
              .root = static_cast<uint32_t>(root) & 0xfffffU,
              .kind = kind,
              .dtype = type.dtype};
}

// Sets the call's op from a ReduceOp. For PREMUL_SUM, which is a sum of scaled values, it returns
// the scaled copy of `inputs` that must be reduced in their place.
std::optional<Tensor> set_op(Call& call, nb::handle op, Tensors inputs) {
  static constinit Imported codes(kDtypesModule, "OPS_BY_HASH");
  static constinit Imported premultiplied(kDtypesModule, "premultiplied");
  static const Kernels& kernels = best_kernels();
  if (PyObject* const code = PyDict_GetItem(codes.get(), nb::int_(nb::hash(op)).ptr())) {
    call.op = static_cast<Op>(PyLong_AsLong(code));
    if (call.dtype != kOpaque && find_kernel(kernels, call.dtype, call.op) != nullptr) return {};
  }
  call.op = Op::kSum;
  return Tensor(premultiplied(as_list(inputs), op));  // this raises for any other op
}

nb::object finish_call(Operation& done) {
  if (done.value.is_valid()) done.value();
  if (done.is_receive) return nb::int_(done.as<Receive>().from.rank);
  return nb::none();
}

// One call, from the checks of its tensors to its start. A blocking call needs no ringway.Request.
struct TorchCall {
  TorchCall(GroupHandle& handle, bool asynchronous)
      : request(asynchronous ? RequestObject::make(handle) : nb::object()),
        operation(asynchronous ? RequestObject::of(request).operation : blocking.emplace(handle)),
        buffers(operation) {}

  std::optional<Operation> blocking;
  nb::object request;
  Operation& operation;
  Buffers buffers;
};

// The engine trusts the addresses and counts that it is given, so all checks are here.
class TorchCalls {
 public:
  explicit TorchCalls(GroupHandle& handle) : handle_(handle) {}

  nb::object barrier(bool asynchronous) {
    TorchCall torch_call(handle_, asynchronous);
    torch_call.operation.set_collective(Call{.kind = Kind::kBarrier}, nullptr, nullptr);
    return launch(torch_call, {});
  }

  // Without a root, this is an allreduce.
  nb::object reduce(nb::handle given, nb::handle op, nb::handle root, bool asynchronous) {
    const Tensor tensor = read_one(given);
    Call call = root.is_none()
                    ? describe(Kind::kAllreduce, *tensor.type, tensor.count)
                    : describe(Kind::kReduce, *tensor.type, tensor.count, read_rank(root, "root"));
    const std::optional<Tensor> scaled = set_op(call, op, only(tensor));
    TorchCall torch_call(handle_, asynchronous);
    Buffers& buffers = torch_call.buffers;
    const bool writes = root.is_none() || is_root(call);
    std::byte* const output = writes ? buffers.use_as_output(only(tensor), true).data() : nullptr;
    std::byte* const input =
        writes && !scaled ? output : buffers.use_as_input(only(scaled ? *scaled : tensor));
    torch_call.operation.set_collective(call, input, output);
    return launch(torch_call, only(tensor));
  }

  nb::object broadcast(nb::handle given, nb::handle root, bool asynchronous) {
    const Tensor tensor = read_one(given);
    const Call call =
        describe(Kind::kBroadcast, *tensor.type, tensor.count, read_rank(root, "root"));
    TorchCall torch_call(handle_, asynchronous);
    std::byte* const memory = is_root(call) ? torch_call.buffers.use_as_input(only(tensor))
                                            : torch_call.buffers.use_as_output(only(tensor)).data();
    torch_call.operation.set_collective(call, memory, memory);
    return launch(torch_call, only(tensor));
  }

  nb::object allgather(nb::handle whole, nb::handle part, bool asynchronous) {
    const std::vector<Tensor> outputs = read_whole(whole, handle_.ranks());
    const Tensor own = read_one(part);
    Bounds bounds = divide_around(outputs, own, "output");
    const size_t own_offset = bounds[handle_.rank()] * own.type->itemsize;
    Call call = describe(Kind::kAllgather, *own.type, bounds.back());
    TorchCall torch_call(handle_, asynchronous);
    const std::span<std::byte> output = torch_call.buffers.use_as_output(outputs);
    std::byte* const input = torch_call.buffers.use_as_input(only(own), output, own_offset);
    torch_call.operation.input_bounds = in_elements(std::move(bounds), *own.type);
    share_bounds(call, torch_call.operation.input_bounds);
    torch_call.operation.set_collective(call, input, output.data());
    return launch(torch_call, outputs);
  }

  nb::object reduce_scatter(nb::handle part, nb::handle whole, nb::handle op, bool asynchronous) {
    const std::vector<Tensor> inputs = read_whole(whole, handle_.ranks());
    const Tensor own = read_one(part);
    Bounds bounds = divide_around(inputs, own, "input");
    Call call = describe(Kind::kReduceScatter, *own.type, bounds.back());
    const std::optional<Tensor> scaled = set_op(call, op, inputs);
    TorchCall torch_call(handle_, asynchronous);
    const std::span<std::byte> output = torch_call.buffers.use_as_output(only(own));
    std::byte* const input =
        torch_call.buffers.use_as_input(scaled ? only(*scaled) : Tensors(inputs), output);
    torch_call.operation.input_bounds = std::move(bounds);
    share_bounds(call, torch_call.operation.input_bounds);
    torch_call.operation.set_collective(call, input, output.data());
    return launch(torch_call, only(own));
  }

  nb::object gather(nb::handle whole, nb::handle part, nb::handle root, bool asynchronous) {
    const Tensor own = read_one(part);
    const Call call = describe(Kind::kGather, *own.type, own.count, read_rank(root, "root"));
    const std::vector<Tensor> outputs = read_on_root(call, whole, own, "output");
    TorchCall torch_call(handle_, asynchronous);
    std::span<std::byte> output;
    if (is_root(call)) output = torch_call.buffers.use_as_output(outputs);
    std::byte* const input = torch_call.buffers.use_as_input(only(own), output);
    torch_call.operation.set_collective(call, input, output.data());
    return launch(torch_call, outputs);
  }

  nb::object scatter(nb::handle part, nb::handle whole, nb::handle root, bool asynchronous) {
    const Tensor own = read_one(part);
    const Call call = describe(Kind::kScatter, *own.type, own.count, read_rank(root, "root"));
    const std::vector<Tensor> inputs = read_on_root(call, whole, own, "input");
    TorchCall torch_call(handle_, asynchronous);
    const std::span<std::byte> output = torch_call.buffers.use_as_output(only(own));
    std::byte* const input =
        is_root(call) ? torch_call.buffers.use_as_input(inputs, output) : nullptr;
    torch_call.operation.set_collective(call, input, output.data());
    return launch(torch_call, only(own));
  }

  nb::object alltoall(nb::handle given_outputs, nb::handle given_inputs,
                      const std::vector<int64_t>& output_rows,
                      const std::vector<int64_t>& input_rows, bool asynchronous) {
    const std::vector<Tensor> outputs = read_whole(given_outputs, handle_.ranks());
    const std::vector<Tensor> inputs = read_whole(given_inputs, handle_.ranks());
    const ElementType& type = common_type(outputs, inputs);
    Bounds sent = divide(inputs, "input", input_rows);
    Bounds received = divide(outputs, "output", output_rows);
    if (own_length(sent) != own_length(received)) {
      fail(PyExc_ValueError, "rank %zu sends %zu elements to itself, but expects %zu",
           handle_.rank(), own_length(sent), own_length(received));
    }
    TorchCall torch_call(handle_, asynchronous);
    const std::span<std::byte> output = torch_call.buffers.use_as_output(outputs);
    std::byte* const input = torch_call.buffers.use_as_input(inputs, output);
    // It always has bounds, since parts that are even on this rank need not be so on the others.
    torch_call.operation.input_bounds = in_elements(std::move(sent), type);
    torch_call.operation.output_bounds = in_elements(std::move(received), type);
    torch_call.operation.set_collective(describe(Kind::kAlltoall, type, 0), input, output.data());
    return launch(torch_call, outputs);
  }

  nb::object send(nb::handle given, nb::handle dest, nb::handle tag) {
    const Address to{kArrayChannel, read_tag(tag), read_rank(dest, "dst")};
    const Tensor tensor = read_one(given);
    TorchCall torch_call(handle_, true);
    const std::byte* const data = torch_call.buffers.use_as_input(only(tensor));
    Send& request = torch_call.operation.set_send(to, data, tensor.bytes());
    request.datatype = {tensor.type->dtype, tensor.type->name};
    return launch(torch_call, {});
  }

  nb::object receive(nb::handle given, nb::handle source, nb::handle tag) {
    const Address wanted{kArrayChannel, read_tag(tag),
                         source.is_none() ? kAny : read_rank(source, "src")};
    const Tensor tensor = read_one(given);
    TorchCall torch_call(handle_, true);
    const std::span<std::byte> memory = torch_call.buffers.use_as_output(only(tensor));
    Receive& request = torch_call.operation.set_receive(wanted, memory.data(), memory.size());
    request.datatype = {tensor.type->dtype, tensor.type->name};
    // PyTorch has no way to tell the receiver that a message was shorter than its tensor.
    request.exact = true;
    torch_call.operation.is_receive = true;
    return launch(torch_call, only(tensor));
  }

  std::optional<nb::list> batch;  // while PyTorch coalesces calls, their Works
  nb::set undelivered;            // the requests whose result PyTorch has yet to copy

 private:
  // Runs a blocking call and returns None, or starts an asynchronous one and returns its Work.
  nb::object launch(TorchCall& torch_call, Tensors outputs) {
    static constinit Imported advise(kWorkModule, "advise");
    Operation& operation = torch_call.operation;
    operation.value = torch_call.buffers.deliver;
    operation.finish = finish_call;
    if (!operation.blocking) return start(torch_call, outputs);
    try {
      operation.run();
    } catch (const nb::python_error& error) {
      advise(error.value());
      throw;
    }
    return operation.result();
  }

  nb::object start(TorchCall& torch_call, Tensors outputs) {
    static constinit Imported finished(kWorkModule, "FINISHED");
    static constinit Imported collective_work(kWorkModule, "Work");
    static constinit Imported message_work(kWorkModule, "MessageWork");
    static constinit Imported deliver_when_done(kWorkModule, "deliver_when_done");
    static constinit Name requests_name("requests");
    static constinit Name outputs_name("outputs");
    RequestObject& request = RequestObject::of(torch_call.request);
    Operation& operation = request.operation;
    request.start();
    if (outputs.empty() && operation.known_done() && !operation.failed()) {
      return nb::borrow(finished.get());
    }
    nb::object work;
    try {
      const bool is_collective = operation.request()->type == Request::Type::kCollective;
      work = is_collective ? collective_work() : message_work();
      nb::setattr(work, requests_name.get(), nb::make_tuple(torch_call.request));
      nb::setattr(work, outputs_name.get(), as_list(outputs));
      // A small call often ends while its Work is made, and then its tensors need no pin.
      if (!operation.poll()) {
        for (const nb::object& tensor : torch_call.buffers.in_place) request.pin(tensor.ptr());
      }
    } catch (...) {
      operation.abandon();  // nothing would keep its memory in place
      request.poll();
      throw;
    }
    if (operation.value.is_valid()) deliver_when_done(torch_call.request, undelivered);
    if (batch) batch->append(work);
    return work;
  }

  int32_t read_rank(nb::handle given, const char* name) const {
    const Py_ssize_t rank = read_int(given, name);
    if (rank >= 0 && static_cast<size_t>(rank) < handle_.ranks()) return static_cast<int32_t>(rank);
    fail(PyExc_ValueError, "%s=%S is not a rank of this group, which has 0 to %zu", name,
         given.ptr(), handle_.ranks() - 1);
  }
  [[nodiscard]] bool is_root(const Call& call) const { return call.root == handle_.rank(); }
  [[nodiscard]] size_t own_length(const Bounds& bounds) const {
    return bounds[handle_.rank() + 1] - bounds[handle_.rank()];
  }
  static Bounds in_elements(Bounds bounds, const ElementType& type) {
    for (size_t& bound : bounds) bound *= type.scale;
    return bounds;
  }

  // Returns where each rank's part starts, in one tensor per rank or in a single one. A single one
  // is divided into these numbers of rows, or without them evenly.
  Bounds divide(Tensors whole, const char* name, const std::vector<int64_t>& rows = {}) const {
    const size_t ranks = handle_.ranks();
    if (!rows.empty() && whole.size() == 1) return divide_rows(whole[0], name, rows);
    if (whole.size() == 1 && whole[0].count % ranks != 0) {
      fail(PyExc_ValueError, "the %s has %zu elements, which do not divide among %zu ranks", name,
           whole[0].count, ranks);
    }
    Bounds bounds(ranks + 1);
    for (size_t rank = 0; rank < ranks; ++rank) {
      bounds[rank + 1] =
          bounds[rank] + (whole.size() == 1 ? whole[0].count / ranks : whole[rank].count);
    }
    return bounds;
  }

  Bounds divide_rows(const Tensor& whole, const char* name,
                     const std::vector<int64_t>& rows) const {
    const auto shape = field<std::vector<int64_t>>(whole.object, "shape");
    int64_t left = shape.empty() ? -1 : shape[0];
    const size_t row = left > 0 ? whole.count / static_cast<size_t>(left) : 0;
    Bounds bounds{0};
    for (const int64_t number : rows) {
      left = number < 0 || number > left ? -1 : left - number;
      bounds.push_back(bounds.back() + static_cast<size_t>(number) * row);
    }
    if (rows.size() == handle_.ranks() && left == 0) return bounds;
    fail(PyExc_ValueError,
         "%s_split_sizes=%R must divide dimension 0 of the %s, of shape %R, among %zu ranks", name,
         nb::cast(rows).ptr(), name, nb::cast(shape).ptr(), handle_.ranks());
  }

  // Like `divide`, and checks that this rank's part has the size and the dtype of its `own` tensor.
  Bounds divide_around(Tensors whole, const Tensor& own, const char* name) const {
    common_type(whole, only(own));
    Bounds bounds = divide(whole, name);
    if (own_length(bounds) == own.count) return bounds;
    fail(PyExc_ValueError, "the %s has %zu elements for rank %zu, whose own tensor has %zu", name,
         own_length(bounds), handle_.rank(), own.count);
  }

  // Returns the root's list of a gather or a scatter, which PyTorch wraps in another list. On any
  // other rank it returns no tensors.
  std::vector<Tensor> read_on_root(const Call& call, nb::handle lists, const Tensor& own,
                                   const char* name) const {
    if (!is_root(call)) return {};
    if (const size_t length = nb::len(lists); length != 1) {
      fail(PyExc_ValueError, "the root must pass one list of %s tensors, not %zu", name, length);
    }
    std::vector<Tensor> whole = read_whole(nb::object(lists[0]), handle_.ranks());
    divide_around(whole, own, name);
    for (const Tensor& tensor : whole) {
      if (tensor.count == whole[0].count) continue;
      fail(PyExc_ValueError, "the %s tensors must be of one size, not of %zu and %zu elements",
           name, whole[0].count, tensor.count);
    }
    return whole;
  }

  GroupHandle& handle_;
};

}  // namespace

void add_torch_calls(nb::module_& module) {
  const auto given = nb::arg();
  const auto or_none = nb::arg().none();
  nb::class_<TorchCalls>(module, "TorchCalls")
      .def(nb::init<GroupHandle&>(), nb::keep_alive<1, 2>())
      .def_rw("batch", &TorchCalls::batch, nb::for_setter(or_none))
      .def_ro("undelivered", &TorchCalls::undelivered)
      .def("barrier", &TorchCalls::barrier)
      .def("reduce", &TorchCalls::reduce, given, given, or_none, given)
      .def("broadcast", &TorchCalls::broadcast)
      .def("allgather", &TorchCalls::allgather)
      .def("reduce_scatter", &TorchCalls::reduce_scatter)
      .def("gather", &TorchCalls::gather)
      .def("scatter", &TorchCalls::scatter)
      .def("alltoall", &TorchCalls::alltoall)
      .def("send", &TorchCalls::send)
      .def("receive", &TorchCalls::receive, given, or_none, given);
}

}  // namespace ringway::python::torch
