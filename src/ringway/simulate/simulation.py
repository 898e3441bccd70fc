"""A deterministic simulation of flows that share links, in virtual time. Bytes and seconds."""

import heapq
import itertools
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringway._engine import Timeline
from ringway.simulate import checks
from ringway.simulate.admission import Gate, WhenFull
from ringway.simulate.parts import AT_GATE, FINISHED, Flow, Link, Memory, Path
from ringway.simulate.stuck import stuck
from ringway.topology import LinkKind, Topology

# Between two looks at signals and progress.
_INSTANTS = 64


class Simulation:
    """Links, memories and flows. With a `topology`, it starts with that one's links and memories.

    A flow for which its destination has no memory will, by `when_full`, "wait" until there is,
    "retry" every `retry_delay`, or "fail".
    """

    def __init__(
        self, topology: Topology | None = None, *, when_full: str = "wait", retry_delay: float = 1.0
    ) -> None:
        if when_full not in list(WhenFull):
            raise ValueError(f"when_full must be one of {', '.join(WhenFull)}, not {when_full!r}")
        checks.positive(retry_delay, "retry_delay")
        self.topology = topology
        self._timeline = Timeline()
        self._gate = Gate(self._timeline, WhenFull(when_full), retry_delay, self.call_at)
        self._links: dict[str, Link] = {}
        self._memories: dict[str, Memory] = {}
        self._paths: dict[tuple[Link | str, ...], Path] = {}
        self._routes: dict[tuple[str, str], Path] = {}
        self._numbered_paths: list[Path] = []
        # Flows that are added in bulk get their object only when it is asked for.
        self._flows: dict[int, Flow] = {}
        self._path_of = array("i")
        self._priority_of = array("i")
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._ended: deque[Flow] = deque()  # whose callbacks are due
        self._running = False
        for link in topology.links if topology else ():
            shared = link.kind is not LinkKind.DELAY
            self.add_link(link.name, link.bandwidth, link.latency, shared=shared)
        for device in topology.devices if topology else ():
            if device.memory is not None:
                self.add_memory(device.name, device.memory)

    @property
    def now(self) -> float:
        return self._timeline.now

    @property
    def links(self) -> Mapping[str, Link]:
        return MappingProxyType(self._links)

    @property
    def memories(self) -> Mapping[str, Memory]:
        return MappingProxyType(self._memories)

    @property
    def flow_count(self) -> int:
        return len(self._timeline)

    def flow(self, number: int) -> Flow:
        if number not in self._flows:
            checks.whole(number, "a flow's number", 0, self.flow_count - 1)
            path = self._numbered_paths[self._path_of[number]]
            self._flows[number] = Flow(self, number, path, self._priority_of[number])
        return self._flows[number]

    # Building

    def add_link(
        self,
        name: str,
        bandwidth: float = math.inf,
        latency: float = 0.0,
        *,
        limit: int | None = None,
        shared: bool = True,
    ) -> Link:
        """`limit` is the most flows that it carries at once.

        A link that is not `shared`, or has no bandwidth given, is a pure delay: every flow gets
        its whole bandwidth.
        """
        if name in self._links:
            raise ValueError(f"there is a link {name!r} already")
        return self._set_link(name, bandwidth, latency, limit, shared)

    def _set_link(
        self, name: str, bandwidth: float, latency: float, limit: int | None, shared: bool
    ) -> Link:
        """It may take the place of a link that no flow has used yet."""
        bandwidth = checks.amount(bandwidth, "bandwidth", endless=True)
        latency = checks.amount(latency, "latency")
        limit = None if limit is None else checks.whole(limit, "limit", 1)
        link = Link(self, name, bandwidth, latency, limit, shared and bandwidth < math.inf)
        self._links[name] = link
        return link

    def add_memory(self, name: str, capacity: float) -> Memory:
        """For the flows that are added from now on with that `destination`."""
        self._memories[name] = Memory(name, math.floor(checks.amount(capacity, "capacity")))
        return self._memories[name]

    def route(self, source: str, destination: str) -> tuple[Link, ...]:
        """The links between two devices of the topology."""
        return self._route(source, destination).links

    def add_flow(
        self,
        size: float,
        path: Iterable[Link | str] | None = None,
        *,
        source: str | None = None,
        destination: str | None = None,
        start: float = 0.0,
        after: Iterable[Flow] = (),
        priority: int = 0,
        latency: float = 0.0,
        memory: float | None = None,
        hold: float = 0.0,
        name: str | None = None,
        on_end: Callable[[Flow], object] | None = None,
    ) -> Flow:
        """A flow along `path`, or by the topology's route from `source` to `destination`.

        It is due at `start`, or now if that has passed, once the flows in `after` have finished.
        It waits out its path's latency and its own, and then shares bandwidth with the flows of
        its `priority`; a higher one goes first. It takes `memory` at its destination, by default
        its size, until `hold` seconds after its finish. `on_end` is called however it ends.
        """
        if path is not None:
            way = self._path(path)
        elif source is not None and destination is not None:
            way = self._route(source, destination)
        else:
            raise ValueError("a flow needs a path, or a source and a destination")
        size = checks.amount(size, "size")
        start = checks.amount(start, "start")
        priority = checks.whole(priority, "priority")
        latency = checks.amount(latency, "latency") + way.latency
        need = math.ceil(size if memory is None else checks.amount(memory, "memory"))
        hold = checks.amount(hold, "hold", endless=True)
        leaders = [self._own(leader) for leader in after]
        if on_end is not None and not callable(on_end):
            raise TypeError(f"on_end must be a function of the flow, not {on_end!r}")

        number = self._timeline.add(size, way.number, priority, start, latency)
        self._path_of.append(way.number)
        self._priority_of.append(priority)
        flow = self._flows[number] = Flow(self, number, way, priority)
        flow._name, flow._on_end = name, on_end
        if need and destination in self._memories:
            flow._memory, flow._need, flow._hold = self._memories[destination], need, hold
        if flow._memory or way.limited:
            self._send_by_gate(number)
        elif on_end:
            self._timeline.watch(number)
        for leader in leaders:
            self._timeline.add_dependency(number, leader)
        return flow

    def add_flows(
        self,
        sizes: ArrayLike,
        paths: Sequence[Iterable[Link | str]],
        path_of: ArrayLike | None = None,
        *,
        start: ArrayLike = 0.0,
        priority: ArrayLike = 0,
        latency: ArrayLike = 0.0,
        after: tuple[ArrayLike, ArrayLike] = ((), ()),
    ) -> range:
        """Many flows at once, which take no memory. It returns their numbers.

        Each has one of `paths`, or the one with its index in `path_of`. The other arguments have
        an entry for each, or one for all. `after` is two arrays of indices into these flows:
        each in the first waits for the one beside it in the second.
        """
        ways = [self._path(path) for path in paths]
        path_of = np.arange(len(ways)) if path_of is None else path_of
        count = np.size(path_of)
        choice = checks.wholes(path_of, "path_of", count, 0, len(ways) - 1)
        routes = np.array([way.number for way in ways], np.int32)[choice]
        delays = np.array([way.latency for way in ways])[choice]
        delays += checks.amounts(latency, "latency", count)
        priorities = checks.wholes(priority, "priority", count)
        first = self.flow_count
        followers, leaders = (
            checks.wholes(side, "after", np.size(after[0]), 0, count - 1) + np.int32(first)
            for side in after
        )
        sizes, start = checks.amounts(sizes, "sizes", count), checks.amounts(start, "start", count)

        self._timeline.add_many(sizes, routes, priorities, start, delays)
        self._timeline.add_dependencies(followers, leaders)
        self._path_of.frombytes(routes.tobytes())
        self._priority_of.frombytes(priorities.tobytes())
        limited = np.array([bool(way.limited) for way in ways], bool)[choice]
        for number in (np.flatnonzero(limited) + first).tolist():
            self._send_by_gate(number)
        return range(first, first + count)

    def call_at(self, time: float, callback: Callable[[], object]) -> None:
        """It is called after the flows that end at that time, and in the order of asking."""
        if checks.amount(time, "time") < self.now:
            raise ValueError(f"the time {time:g} s has passed; it is {self.now:g} s")
        heapq.heappush(self._timers, (time, next(self._order), callback))

    # Running

    def run(
        self, until: float = math.inf, progress: Callable[[int, int], object] | None = None
    ) -> None:
        """Go on to the time `until`, or else until all flows have ended.

        Raises StuckError if some never can. Now and then `progress` gets the number of flows that
        have ended, and of all.
        """
        until = checks.amount(until, "until", endless=True)
        if self._running:
            raise RuntimeError("a callback cannot run the simulation that has called it")
        self._running = True
        try:
            while self._step(until):
                if progress is not None:
                    progress(self._timeline.ended_count, self.flow_count)
        finally:
            self._running = False
        if until == math.inf and self._timeline.ended_count < self.flow_count:
            raise stuck(self)

    def _step(self, until: float) -> bool:
        """Queues move last, so that all that comes at one instant is put in order first."""
        timeline = self._timeline
        due = self._timers[0][0] if self._timers else math.inf
        if self._ended:
            flow = self._ended.popleft()
            assert flow._on_end is not None
            flow._on_end(flow)
        elif not timeline.run(timeline.now, _INSTANTS):
            pass
        elif due <= timeline.now:
            heapq.heappop(self._timers)[2]()
        elif not self._gate.dispatch() and timeline.run(min(due, until), _INSTANTS):
            return due <= until and due < math.inf
        self._take_notices()
        return True

    def _take_notices(self) -> None:
        # Flows that come at one instant join their queues in the order of adding.
        for number in sorted(self._timeline.take_notices()):
            flow, stage = self.flow(number), self._timeline.stage(number)
            if stage == AT_GATE:
                self._gate.arrive(flow)
            elif stage >= FINISHED:
                self._gate.end(flow)
                if flow._on_end is not None:
                    self._ended.append(flow)

    # Results

    def beginnings(self) -> NDArray[np.float64]:
        """Every flow's `began`, with NaN for None."""
        times = self._timeline.beginnings()
        return np.where(times < math.inf, times, math.nan)

    def finishes(self) -> NDArray[np.float64]:
        """Every flow's `finish`, with NaN for None."""
        return np.where(self._timeline.stages() == FINISHED, self._timeline.endings(), math.nan)

    def carried(self) -> dict[str, float]:
        """The bytes that have crossed each link."""
        carried = self._timeline.carried().tolist()
        return {name: carried[link._number] for name, link in self._links.items()}

    # For the parts

    def _do(self, action: Callable[[], None], at: float | None) -> None:
        if at is None:
            self._take_notices()
            action()
            self._take_notices()
        else:
            self.call_at(at, action)

    def _own(self, flow: Flow) -> int:
        if not isinstance(flow, Flow) or flow._simulation is not self:
            raise ValueError(f"{flow!r} is not a flow of this simulation")
        return flow.number

    def _send_by_gate(self, number: int) -> None:
        self._timeline.hold(number)
        self._timeline.watch(number)

    def _path(self, given: Iterable[Link | str]) -> Path:
        if isinstance(given, str):
            raise TypeError(f"a path is a list of links, such as [{given!r}]")
        key = tuple(given)
        if key not in self._paths:
            links = tuple(map(self._link, key))
            number = self._timeline.add_route([link._number for link in links])
            limited = tuple(dict.fromkeys(link for link in links if link.limit is not None))
            self._paths[key] = Path(links, number, sum(link.latency for link in links), limited)
            self._numbered_paths.append(self._paths[key])
        return self._paths[key]

    def _link(self, given: Link | str) -> Link:
        link = given if isinstance(given, Link) else self._links.get(given)
        if link is None or link._simulation is not self:
            raise ValueError(f"there is no link {given!r}")
        return link

    def _route(self, source: str, destination: str) -> Path:
        if (source, destination) not in self._routes:
            if self.topology is None:
                raise ValueError("without a topology, a flow needs a path")
            links = self.topology.route(source, destination).links
            self._routes[source, destination] = self._path([link.name for link in links])
        return self._routes[source, destination]
