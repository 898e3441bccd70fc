#include "bindings/membership.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <utility>

namespace ringway::python {
namespace {

using namespace nb::literals;

int64_t vote(Port& port, uint32_t digest, int64_t ballot) {
  const Call call{.count = 1,
                  .digest = digest,
                  .kind = Kind::kAllreduce,
                  .op = Op::kSum,
                  .dtype = Dtype::kInt64};
  Collective request(port.context(), port.plan_for(call), call);
  request.input.base = request.output.base = reinterpret_cast<std::byte*>(&ballot);
  request.is_vote = true;
  port.run(request, sizeof ballot);
  return ballot;
}

void tell(Session& session, Peer peer, const nb::bytes& note, Port* about) {
  session.get().tell(peer, {note.c_str(), note.size()},
                     about != nullptr ? &about->context() : nullptr);
}

// A method of the engine, as one of its session.
template <class Result, class... Arguments>
auto forward(Result (Engine::*method)(Arguments...)) {
  return [method](Session& session, Arguments... arguments) {
    return (session.get().*method)(arguments...);
  };
}

}  // namespace

void add_membership(nb::module_& module, nb::class_<Session>& engine, nb::class_<Port>& port) {
  nb::enum_<Presence>(module, "Presence")
      .value("HERE", Presence::kHere)
      .value("LEFT", Presence::kLeft)
      .value("RAISED", Presence::kRaised)
      .value("CRASHED", Presence::kCrashed)
      .value("FENCED", Presence::kFenced)
      .value("UNREACHABLE", Presence::kUnreachable)
      .value("VANISHED", Presence::kVanished);
  nb::class_<News>(module, "News")
      .def_ro("peer", &News::peer)
      .def_ro("presence", &News::presence)
      .def_prop_ro("text",
                   [](const News& news) { return nb::bytes(news.text.data(), news.text.size()); })
      .def_ro("certain", &News::certain);

  engine.def("subscribe", forward(&Engine::subscribe))
      .def("take_news", forward(&Engine::take_news))
      .def("tell", tell, "peer"_a, "note"_a, "about"_a.none())
      .def("heed", forward(&Engine::heed))
      .def("expect", forward(&Engine::expect))
      .def("welcome", forward(&Engine::welcome))
      .def("drop", forward(&Engine::drop))
      .def("evicted", forward(&Engine::evicted));

  port.def("vote", vote)
      .def("verdict",
           [](Port& self) {
             const Verdict verdict = self.engine().verdict(self.context());
             return std::pair(verdict.votes, verdict.tally);
           })
      .def("revoke_if_doomed", [](Port& self) { self.engine().revoke_if_doomed(self.context()); });
}

}  // namespace ringway::python
