"""Builds a simulation from a scenario. Its flows are numbered as in the file."""

import math
from collections.abc import Callable

from ringway.simulate.flows.from_json import nearest
from ringway.simulate.flows.scenario import FlowSpec, LinkSpec, Scenario
from ringway.simulate.parts import Flow, Link
from ringway.simulate.simulation import Simulation
from ringway.topology import DeviceKind, Topology


class _BadValue(ValueError):
    """A flow's `key` has a value that cannot be used."""

    def __init__(self, key: str, cause: object) -> None:
        super().__init__(cause)
        self.key = key


def build(
    scenario: Scenario,
    topology: Topology | None,
    progress: Callable[[int, int], object] | None = None,
) -> Simulation:
    """Build the simulation. In the scenario, this replaces devices' aliases by their names."""
    simulation = Simulation(
        topology, when_full=scenario.when_full, retry_delay=scenario.retry_delay
    )
    devices = _Devices(topology)
    for name, link in scenario.links.items():
        if topology and "->" in name and name not in simulation.links and link.bandwidth is None:
            cause = f"the topology has no such link{nearest(name, simulation.links)}"
            raise scenario.error(("links", name), cause)
        _schedule_link(_add_link(simulation, name, link), link)
    memories = {devices.name_or_same(name): name for name in scenario.memories}
    for device, name in memories.items():
        simulation.add_memory(device, scenario.memories[name])

    for number, spec in enumerate(scenario.flows):
        if progress is not None:
            progress(0, len(scenario.flows))  # finding many routes takes a while
        try:
            _schedule_flow(_add_flow(simulation, spec, devices), spec)
        except ValueError as error:
            key = (error.key,) if isinstance(error, _BadValue) else ()
            raise scenario.error(("flows", number, *key), str(error)) from None
    _add_dependencies(simulation, scenario)
    destinations = {spec.destination for spec in scenario.flows}
    for device, name in memories.items():
        if device not in destinations and not devices.has(device):
            hint = nearest(name, filter(None, destinations))
            raise scenario.error(("memories", name), f"no flow has this destination{hint}")
    return simulation


class _Devices:
    """Finds a device by its name in any case, or a GPU by its index (a host, without GPUs)."""

    def __init__(self, topology: Topology | None) -> None:
        self._topology = topology
        every = topology.devices if topology else ()
        numbered = (topology and topology.gpus) or [d for d in every if d.kind is DeviceKind.HOST]
        self._names = {str(index): device.name for index, device in enumerate(numbered)}
        self._names |= {device.name.lower(): device.name for device in every}
        self._names |= {device.name: device.name for device in every}

    def has(self, given: str) -> bool:
        return given in self._names or given.lower() in self._names

    def name_or_same(self, given: str) -> str:
        return self._names.get(given) or self._names.get(given.lower(), given)

    def name(self, key: str, given: str | None) -> str:
        if not given:
            raise _BadValue(key, "a flow needs a path, or a source and a destination")
        if self._topology is None:
            raise _BadValue(key, "a route between devices needs a topology; give --topology")
        try:
            return self._topology.device(self.name_or_same(given)).name
        except ValueError as error:
            raise _BadValue(key, error) from None


def _add_link(simulation: Simulation, name: str, spec: LinkSpec) -> Link:
    old = simulation.links.get(name)
    bandwidth, latency = (old.bandwidth, old.latency) if old else (math.inf, 0.0)
    return simulation._set_link(
        name,
        bandwidth if spec.bandwidth is None else spec.bandwidth,
        latency if spec.latency is None else spec.latency,
        spec.limit,
        (old is None or old.shared) if spec.shared is None else spec.shared,
    )


def _schedule_link(link: Link, spec: LinkSpec) -> None:
    for at in spec.restore:
        link.restore(at=at)
    for change in spec.changes:
        link.set_bandwidth(change.bandwidth, at=change.at)
    for at in spec.fail:
        link.fail(at=at)


def _add_flow(simulation: Simulation, spec: FlowSpec, devices: _Devices) -> Flow:
    if spec.path is None:
        spec.source = devices.name("source", spec.source)
        spec.destination = devices.name("destination", spec.destination)
    elif spec.destination is not None:
        spec.destination = devices.name_or_same(spec.destination)
    for link in spec.path or ():
        if link not in simulation._links:
            raise _BadValue("path", f"there is no link {link!r}{nearest(link, simulation.links)}")
    if (spec.memory or spec.hold) and spec.destination not in simulation.memories:
        raise _BadValue("memory" if spec.memory else "hold", "its destination is not in `memories`")
    return simulation.add_flow(
        spec.size,
        spec.path,
        source=spec.source,
        destination=spec.destination,
        start=spec.start,
        priority=spec.priority,
        latency=spec.latency,
        memory=spec.memory,
        hold=spec.hold,
        name=spec.name,
    )


def _schedule_flow(flow: Flow, spec: FlowSpec) -> None:
    for at in spec.preempt:
        flow.preempt(at=at)
    for at in spec.resume:
        flow.resume(at=at)
    if spec.cancel is not None:
        flow.cancel(at=spec.cancel)


def _add_dependencies(simulation: Simulation, scenario: Scenario) -> None:
    """Add the dependencies once all flows exist, since one may wait for a later one."""
    named: dict[str, list[int]] = {}
    for number, spec in enumerate(scenario.flows):
        if spec.name is not None:
            named.setdefault(spec.name, []).append(number)
    for number, spec in enumerate(scenario.flows):
        for dependency in spec.after:
            try:
                other = _number_of(dependency, named, len(scenario.flows))
            except ValueError as error:
                raise scenario.error(("flows", number, "after"), str(error)) from None
            simulation.flow(number).depend_on(simulation.flow(other))


def _number_of(dependency: str | int, named: dict[str, list[int]], count: int) -> int:
    if isinstance(dependency, int):
        if not 0 <= dependency < count:
            raise ValueError(f"there is no flow {dependency}; they count from 0 to {count - 1}")
        return dependency
    if dependency not in named:
        raise ValueError(f"no flow is called {dependency!r}{nearest(dependency, named)}")
    if len(named[dependency]) > 1:
        raise ValueError(f"{len(named[dependency])} flows are called {dependency!r}")
    return named[dependency][0]
