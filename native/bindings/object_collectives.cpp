// The collectives on Python objects.
//
// Each begins with the collective of the same name on Slots. A slot holds the size of one object's
// data, and the data too if it is small. So small objects take one round. Larger data and
// out-of-band buffers follow, by further collectives if all ranks need them, or else by messages.
#include <algorithm>
#include <list>

#include "bindings/messages.hpp"
#include "bindings/native_calls.hpp"
#include "bindings/pickles.hpp"

namespace ringway::python {
namespace {

struct Slot {
  Slot() = default;
  explicit Slot(const Pickled& pickled) : size(pickled.data.bytes.size()) {
    if (holds_data()) std::ranges::copy(pickled.data.bytes, data.begin());
  }

  [[nodiscard]] bool holds_data() const { return size <= data.size(); }
  // Returns the receiver's Pickled. Its data is in this slot, or in new memory that awaits it.
  Pickled open() {
    return {holds_data() ? OwnedMemory{{}, {data.data(), size}} : OwnedMemory::allocate(size)};
  }

  size_t size = 0;
  std::array<std::byte, 216> data{};  // a slot and a frame's header then fill four cache lines
};

void run_on_bytes(GroupHandle& handle, const Call& call, void* input, void* output) {
  Operation operation(handle);
  operation.set_collective(call, static_cast<std::byte*>(input), static_cast<std::byte*>(output));
  operation.run();
}

void broadcast_memory(GroupHandle& handle, Purpose purpose, const OwnedMemory& memory, int root) {
  run_on_bytes(handle, internal_call(purpose, Kind::kBroadcast, memory.bytes.size(), root),
               memory.bytes.data(), memory.bytes.data());
}

void broadcast_buffers(GroupHandle& handle, Purpose purpose, Pickled& pickled, int root) {
  if (root != handle.context().rank) pickled.allocate_buffers();
  for (const OwnedMemory& buffer : pickled.buffers) broadcast_memory(handle, purpose, buffer, root);
}

void prepare_broadcast_object(Operation& operation, const Arguments& given) {
  constexpr Purpose kWhy = Purpose::kBroadcastObject;
  GroupHandle& handle = operation.handle;
  const int root = read_rank(operation, given, kRoot);
  const bool sends = root == handle.context().rank;
  Pickled pickled = sends ? Pickled::dump(given[kObj]) : Pickled();
  Slot slot(pickled);
  run_on_bytes(handle, internal_call(kWhy, Kind::kBroadcast, sizeof slot, root), &slot, &slot);
  revoke_on_error(handle, [&] {
    if (!sends) pickled = slot.open();
    if (!slot.holds_data()) broadcast_memory(handle, kWhy, pickled.data, root);
    broadcast_buffers(handle, kWhy, pickled, root);
  });
  operation.value = sends ? nb::borrow(given[kObj]) : pickled.load();
}

// Every rank's pickled object, and the memory in which their data lies.
class AllPickles {
 public:
  // Runs the allgather.
  AllPickles(GroupHandle& handle, Purpose purpose, Pickled own)
      : slots_(handle.ranks()), pickles_(handle.ranks()) {
    Slot& slot = slots_[handle.rank()] = Slot(own);
    pickles_[handle.rank()] = std::move(own);
    run_on_bytes(handle, internal_call(purpose, Kind::kAllgather, sizeof slot * slots_.size()),
                 &slot, slots_.data());
    revoke_on_error(handle, [&] {
      if (!std::ranges::all_of(slots_, &Slot::holds_data)) gather_large_data(handle, purpose);
      for (size_t rank = 0; rank < slots_.size(); ++rank) {
        if (rank != handle.rank() && slots_[rank].holds_data())
          pickles_[rank] = slots_[rank].open();
        broadcast_buffers(handle, purpose, pickles_[rank], static_cast<int>(rank));
      }
    });
  }

  [[nodiscard]] nb::object load(size_t rank) const { return pickles_[rank].load(); }

 private:
  void gather_large_data(GroupHandle& handle, Purpose purpose) {
    Operation operation(handle);
    Bounds& bounds = operation.input_bounds = {0};
    for (const Slot& slot : slots_) {
      bounds.push_back(bounds.back() + (slot.holds_data() ? 0 : slot.size));
    }
    large_ = OwnedMemory::allocate(bounds.back());
    operation.set_collective(internal_call(purpose, Kind::kAllgather, bounds.back()),
                             pickles_[handle.rank()].data.bytes.data(), large_.bytes.data());
    operation.run();
    for (size_t rank = 0; rank < slots_.size(); ++rank) {
      if (slots_[rank].holds_data()) continue;
      pickles_[rank].data.bytes = large_.bytes.subspan(bounds[rank], slots_[rank].size);
    }
  }

  std::vector<Slot> slots_;
  OwnedMemory large_;
  std::vector<Pickled> pickles_;
};

// Returns the list of all ranks' objects: `own` for this rank, and `load(rank)` for the others.
template <class Load>
nb::object list_by_rank(const GroupHandle& handle, nb::handle own, const Load& load) {
  nb::list objects;
  for (size_t rank = 0; rank < handle.ranks(); ++rank) {
    objects.append(rank == handle.rank() ? nb::borrow(own) : load(rank));
  }
  return objects;
}

void prepare_allgather_object(Operation& operation, const Arguments& given) {
  const AllPickles all(operation.handle, Purpose::kAllgatherObject, Pickled::dump(given[kObj]));
  operation.value =
      list_by_rank(operation.handle, given[kObj], [&](size_t rank) { return all.load(rank); });
}

void prepare_allreduce_object(Operation& operation, const Arguments& given) {
  const nb::handle function = given[kFunction];
  if (PyCallable_Check(function.ptr()) == 0) {
    fail(PyExc_TypeError, "function must be callable with two objects, not %R", function.ptr());
  }
  // Every rank folds copies, even of its own object, since the function may change its arguments.
  const AllPickles all(operation.handle, Purpose::kAllreduceObject,
                       Pickled::dump(given[kObj], SIZE_MAX));
  operation.value = all.load(0);
  for (size_t rank = 1; rank < operation.handle.ranks(); ++rank) {
    const nb::object next = all.load(rank);
    operation.value = run_python([&] { return function(operation.value, next); });
  }
}

// A gather, scatter or alltoall of objects, in which each object goes to one rank.
class ObjectExchange {
 public:
  explicit ObjectExchange(GroupHandle& handle)
      : handle_(handle), slots_(2 * handle.ranks()), pickles_(2 * handle.ranks()) {}

  // Pickles the object for `rank`, unless that is this rank.
  void add(size_t rank, nb::handle object) {
    if (rank == handle_.rank()) return;
    pickles_[rank] = Pickled::dump(object.ptr());
    slots_[rank] = Slot(pickles_[rank]);
  }
  // Adds one object for each rank, and returns this rank's.
  nb::object add_each(PyObject* objs) {
    require_order(objs, "objs");
    if (!nb::isinstance<nb::iterable>(objs)) {
      fail(PyExc_TypeError, "objs must have one object per rank, not be %R", objs);
    }
    const nb::object items = checked(PySequence_Tuple(objs));
    if (nb::len(items) != handle_.ranks()) {
      fail(PyExc_ValueError, "objs has %zu objects, but the group has %zu ranks", nb::len(items),
           handle_.ranks());
    }
    for (size_t rank = 0; rank < handle_.ranks(); ++rank) add(rank, items[rank]);
    return items[handle_.rank()];
  }

  void run(Purpose purpose, Kind kind, int root = 0) {
    const auto first = static_cast<size_t>(root);
    run_on_bytes(handle_, internal_call(purpose, kind, sizeof(Slot), root),
                 &slots_[kind == Kind::kGather ? first : 0],
                 &slots_[from(kind == Kind::kScatter ? first : 0)]);
    revoke_on_error(handle_, [&] { exchange_the_rest(); });
  }
  [[nodiscard]] nb::object load(size_t rank) const { return pickles_[from(rank)].load(); }

 private:
  // Both vectors hold first what goes to each rank, and then what comes from each.
  [[nodiscard]] size_t from(size_t rank) const { return handle_.ranks() + rank; }
  static Address address(size_t rank) { return {kCollectiveChannel, 0, static_cast<int>(rank)}; }

  void exchange_the_rest() {
    std::list<Operation> sends;
    for (size_t rank = 0; rank < handle_.ranks(); ++rank) {
      const auto start_send = [&](const OwnedMemory& memory) {
        Operation& send = sends.emplace_back(handle_, false);
        send.set_send(address(rank), memory.bytes.data(), memory.bytes.size());
        send.start();
      };
      if (!slots_[rank].holds_data()) start_send(pickles_[rank].data);
      std::ranges::for_each(pickles_[rank].buffers, start_send);
    }
    for (size_t rank = 0; rank < handle_.ranks(); ++rank) {
      Slot& slot = slots_[from(rank)];
      if (slot.size == 0) continue;
      const auto receive_into = [&](const OwnedMemory& memory) {
        Operation receive(handle_);
        receive.set_receive(address(rank), memory.bytes.data(), memory.bytes.size());
        receive.run();
      };
      Pickled& pickled = pickles_[from(rank)] = slot.open();
      if (!slot.holds_data()) receive_into(pickled.data);
      pickled.allocate_buffers();
      std::ranges::for_each(pickled.buffers, receive_into);
    }
    for (Operation& send : sends) send.run();
  }

  GroupHandle& handle_;
  std::vector<Slot> slots_;
  std::vector<Pickled> pickles_;
};

void prepare_gather_object(Operation& operation, const Arguments& given) {
  const int root = read_rank(operation, given, kRoot);
  ObjectExchange exchange(operation.handle);
  exchange.add(static_cast<size_t>(root), given[kObj]);
  exchange.run(Purpose::kGatherObject, Kind::kGather, root);
  if (root != operation.handle.context().rank) return;
  operation.value =
      list_by_rank(operation.handle, given[kObj], [&](size_t rank) { return exchange.load(rank); });
}

void prepare_scatter_object(Operation& operation, const Arguments& given) {
  const int root = read_rank(operation, given, kRoot);
  const bool sends = root == operation.handle.context().rank;
  ObjectExchange exchange(operation.handle);
  if (sends) operation.value = exchange.add_each(given[kObjs]);
  exchange.run(Purpose::kScatterObject, Kind::kScatter, root);
  if (!sends) operation.value = exchange.load(static_cast<size_t>(root));
}

void prepare_alltoall_object(Operation& operation, const Arguments& given) {
  ObjectExchange exchange(operation.handle);
  const nb::object own = exchange.add_each(given[kObjs]);
  exchange.run(Purpose::kAlltoallObject, Kind::kAlltoall);
  operation.value =
      list_by_rank(operation.handle, own, [&](size_t rank) { return exchange.load(rank); });
}

}  // namespace

std::span<const NativeCall> object_collective_calls() {
  static constexpr NativeCall kCalls[] = {
      {"broadcast_object", prepare_broadcast_object},
      {"gather_object", prepare_gather_object},
      {"allgather_object", prepare_allgather_object},
      {"scatter_object", prepare_scatter_object},
      {"alltoall_object", prepare_alltoall_object},
      {"allreduce_object", prepare_allreduce_object},
  };
  return kCalls;
}

}  // namespace ringway::python
