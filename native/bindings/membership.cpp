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
  nb::enum_<Presence>(module, "PeerState")
      .value("ALIVE", Presence::kHere)
      .value("LEFT", Presence::kLeft)
      .value("RAISED", Presence::kRaised)
      .value("CRASHED", Presence::kCrashed)
      .value("FENCED", Presence::kFenced)
      .value("UNREACHABLE", Presence::kUnreachable)
      .value("CONNECTION_REFUSED", Presence::kVanished);
  nb::class_<News>(module, "MembershipEvent")
      .def_ro("peer", &News::peer)
      .def_ro("state", &News::presence)
      .def_prop_ro("text",
                   [](const News& news) { return nb::bytes(news.text.data(), news.text.size()); })
      .def_ro("certain", &News::certain);

  engine.def("subscribe", forward(&Engine::subscribe))
      .def("take_events", forward(&Engine::take_news))
      .def("send_membership", tell, "peer"_a, "message"_a, "about"_a.none())
      .def("set_eager_polling", forward(&Engine::heed))
      .def("expect_group", forward(&Engine::expect))
      .def("add_peer", forward(&Engine::welcome))
      .def("drop_peer", forward(&Engine::drop))
      .def("evicted", forward(&Engine::evicted));

  port.def("vote", vote)
      .def("last_vote",
           [](Port& self) {
             const Verdict verdict = self.engine().verdict(self.context());
             return std::pair(verdict.votes, verdict.tally);
           })
      .def("revoke_if_member_failed",
           [](Port& self) { self.engine().revoke_if_doomed(self.context()); });
}

}  // namespace ringway::python
