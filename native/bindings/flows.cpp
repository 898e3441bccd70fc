#include "bindings/flows.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "flows/timeline.hpp"

namespace ringway::python {
namespace {

namespace nb = nanobind;
using flows::Id;
using flows::Stage;
using flows::Timeline;

template <class T>
using Column = nb::ndarray<const T, nb::ndim<1>, nb::device::cpu>;

void add_many(Timeline& timeline, const Column<double>& size, const Column<Id>& route,
              const Column<int32_t>& priority, const Column<double>& start,
              const Column<double>& latency) {
  const size_t count = size.size();
  if (route.size() != count || priority.size() != count || start.size() != count ||
      latency.size() != count) {
    throw nb::value_error("the columns differ in length");
  }
  for (size_t row = 0; row < count; ++row) {
    timeline.add(size(row), route(row), priority(row), start(row), latency(row));
  }
}

void add_dependencies(Timeline& timeline, const Column<Id>& flow, const Column<Id>& on) {
  if (flow.size() != on.size()) throw nb::value_error("the columns differ in length");
  for (size_t row = 0; row < flow.size(); ++row) timeline.add_dependency(flow(row), on(row));
}

// Returns a NumPy array that owns the values.
template <class T>
auto as_array(std::vector<T> values) {
  auto* const kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept,
                          [](void* old) noexcept { delete static_cast<std::vector<T>*>(old); });
  return nb::ndarray<nb::numpy, T>(kept->data(), {kept->size()}, owner);
}

template <class T, class Field>
auto column(Field Timeline::Flow::* field) {
  return [field](const Timeline& timeline) {
    std::vector<T> values;
    values.reserve(timeline.flows().size());
    for (const Timeline::Flow& flow : timeline.flows())
      values.push_back(static_cast<T>(flow.*field));
    return as_array(std::move(values));
  };
}

std::vector<Id> crossing(const Timeline& timeline, Id link) {
  std::vector<Id> found;
  for (Id id = 0; flows::Sharing::index(id) < timeline.flows().size(); ++id) {
    if (std::ranges::count(timeline.sharing.path(id), link) > 0) found.push_back(id);
  }
  return found;
}

auto carried(const Timeline& timeline) {
  const flows::Sharing& sharing = timeline.sharing;
  std::vector<double> bytes(sharing.links());
  for (Id id = 0; flows::Sharing::index(id) < timeline.flows().size(); ++id) {
    const double moved = sharing.size(id) - sharing.remaining(id, timeline.now);
    for (const Id link : sharing.path(id)) bytes[flows::Sharing::index(link)] += moved;
  }
  return as_array(std::move(bytes));
}

}  // namespace

void add_flows(nb::module_& module) {
  nb::class_<Timeline>(module, "Timeline")
      .def(nb::init<>())
      .def_ro("now", &Timeline::now)
      .def_ro("ended_count", &Timeline::ended)
      .def("__len__", [](const Timeline& self) { return self.flows().size(); })
      .def("add_link", [](Timeline& self, double bandwidth,
                          bool shared) { return self.sharing.add_link(bandwidth, shared); })
      .def("set_bandwidth", [](Timeline& self, Id link,
                               double bandwidth) { self.sharing.set_bandwidth(link, bandwidth); })
      .def("add_route", [](Timeline& self,
                           const std::vector<Id>& links) { return self.sharing.add_route(links); })
      .def("add", &Timeline::add)
      .def("add_many", add_many)
      .def("add_dependency", &Timeline::add_dependency)
      .def("add_dependencies", add_dependencies)
      .def("watch", [](Timeline& self, Id flow) { self.flow(flow).watched = true; })
      .def("hold", &Timeline::hold)
      .def("admit", &Timeline::admit)
      .def("cancel", &Timeline::cancel)
      .def("run", &Timeline::run)
      .def("take_notices", &Timeline::take_notices)
      .def("stage", [](Timeline& self, Id flow) { return static_cast<int>(self.flow(flow).stage); })
      .def("began", [](Timeline& self, Id flow) { return self.flow(flow).began; })
      .def("ended", [](Timeline& self, Id flow) { return self.flow(flow).ended; })
      .def("size", [](Timeline& self, Id flow) { return self.sharing.size(flow); })
      .def("remaining",
           [](Timeline& self, Id flow) { return self.sharing.remaining(flow, self.now); })
      .def("rate", [](Timeline& self, Id flow) { return self.sharing.rate(flow, self.now); })
      .def("load", [](Timeline& self, Id link) { return self.sharing.load(link, self.now); })
      .def("dependencies", &Timeline::dependencies)
      .def("crossing", crossing)
      .def("carried", carried)
      .def("stages", column<uint8_t>(&Timeline::Flow::stage))
      .def("beginnings", column<double>(&Timeline::Flow::began))
      .def("endings", column<double>(&Timeline::Flow::ended));
}

}  // namespace ringway::python
