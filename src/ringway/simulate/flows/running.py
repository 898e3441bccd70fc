"""From a flows file to what became of each flow and link."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ringway.files import read_text
from ringway.simulate.flows.building import build
from ringway.simulate.flows.from_csv import parse_csv
from ringway.simulate.flows.from_json import from_document, parse_json
from ringway.simulate.flows.scenario import Scenario
from ringway.simulate.parts import State
from ringway.simulate.simulation import Simulation
from ringway.simulate.trace import Span, write_trace
from ringway.tables import LIMIT
from ringway.topology import Topology

Source = str | os.PathLike[str] | Mapping[str, object]


@dataclass(slots=True)
class FlowResult:
    name: str  # its index, if it has none
    source: str | None
    destination: str | None
    path: list[str]
    size: float
    start: float  # as it was given
    began: float | None  # when it had all that it waited for
    finish: float | None
    ended: float  # in whatever way
    state: State


@dataclass(slots=True)
class LinkResult:
    name: str
    bytes: float
    use: float | None  # of its stated bandwidth, from the first beginning to the last end


@dataclass(slots=True)
class FlowsReport:
    seconds: float  # when the last flow ended
    flows: list[FlowResult]  # in the order of the file
    links: list[LinkResult]  # that carried anything, the busiest first

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto: a track for each source, or else for each first link."""
        write_trace(path, self._spans())

    def _spans(self) -> Iterator[Span]:
        for flow in self.flows:
            track = flow.source or (flow.path[0] if flow.path else "no link")
            began = flow.ended if flow.began is None else flow.began
            details = {"bytes": flow.size, "state": flow.state, "path": ", ".join(flow.path)}
            yield Span(track, f"flow {flow.name}", began, flow.ended, details)


def load_flows(source: Source, topology: Topology | None = None) -> Simulation:
    """A flows file, or what its JSON would hold, ready to run. Raises ValueError."""
    return build(_read(source), topology)


def run_flows(
    source: Source,
    topology: Topology | None = None,
    *,
    when_full: str | None = None,
    retry_delay: float | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> FlowsReport:
    """What `ringway simulate flows` does. Arguments beat the file's keys.

    Raises ValueError for a bad file, and StuckError if a flow can never finish.
    """
    scenario = _read(source)
    scenario.when_full = when_full or scenario.when_full
    scenario.retry_delay = scenario.retry_delay if retry_delay is None else retry_delay
    simulation = build(scenario, topology, progress)
    simulation.run(progress=progress)
    flows = list(_flow_results(simulation, scenario))
    last = max((flow.ended for flow in flows), default=0.0)
    first = min((flow.began for flow in flows if flow.began is not None), default=0.0)
    return FlowsReport(last, flows, _link_results(simulation, last - first))


def _read(source: Source) -> Scenario:
    if isinstance(source, Mapping):
        return from_document(source)
    path, text = os.fspath(source), read_text(source, LIMIT)
    is_json = text.lstrip().startswith(("{", "[")) or path.lower().endswith(".json")
    return parse_json(text, path) if is_json else parse_csv(text, path)


def _flow_results(simulation: Simulation, scenario: Scenario) -> Iterator[FlowResult]:
    paths = [[link.name for link in path.links] for path in simulation._numbered_paths]
    endings = simulation._timeline.endings().tolist()
    for number, spec in enumerate(scenario.flows):
        flow = simulation.flow(number)
        yield FlowResult(
            flow.name,
            spec.source,
            spec.destination,
            paths[flow._path.number],
            spec.size,
            spec.start,
            flow.began,
            flow.finish,
            endings[number],
            flow.state,
        )


def _link_results(simulation: Simulation, seconds: float) -> list[LinkResult]:
    results = []
    for name, carried in simulation.carried().items():
        link = simulation.links[name]
        most = link._nominal * seconds if link.shared else 0
        if carried:
            results.append(
                LinkResult(name, carried, carried / most if 0 < most < math.inf else None)
            )
    return sorted(results, key=lambda link: (-round(link.use or 0, 9), -link.bytes))
