"""Simulates each request: prefill, a wait for decode memory, the transfer, and decode."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ringway.simulate import checks
from ringway.simulate.serving.lanes import Lanes, Pair
from ringway.simulate.serving.machines import Layout, default_memory, lay_out
from ringway.simulate.serving.model import Model
from ringway.simulate.serving.results import LinkUse, Requests, Result, Setup
from ringway.simulate.serving.traces import Trace
from ringway.simulate.serving.transfers import send
from ringway.simulate.simulation import Simulation
from ringway.topology import Link, Topology

# Round figures for a model of 70 billion parameters on eight H100s, in tokens per second.
_PREFILL_RATE = 20_000.0
_DECODE_RATE = 40.0
_LONGEST = 1e9  # seconds; beyond it, a float no longer tells microseconds apart


def simulate(
    trace: Trace,
    model: Model | None = None,
    *,
    topology: Topology | None = None,
    nodes: int | None = None,
    bandwidth: float | None = None,
    latency: float | None = None,
    prefill_machines: int | None = None,
    decode_machines: int | None = None,
    prefill_rate: float | None = None,
    decode_rate: float | None = None,
    decode_memory: float | None = None,
    layer_by_layer: bool = False,
    rate_scale: float = 1.0,
    progress: Callable[[int, int], object] | None = None,
) -> Result:
    """Serve a trace with prefill and decode on separate machines.

    For an argument that is None a value is assumed, and the result's `assumptions` say which.

    Args:
        trace: The requests.
        model: The shape of the KV cache.
        topology: The machines and their network. A single host is repeated.
        nodes: The number of machines, by default as many as are needed.
        bandwidth: In place of a topology, the bytes per second of each machine's link to a switch.
        latency: With `bandwidth`, the seconds from end to end.
        prefill_machines: How many machines prefill.
        decode_machines: How many machines decode.
        prefill_rate: The tokens per second of one prefill machine.
        decode_rate: The tokens per second of one decoding request.
        decode_memory: The bytes that each decode machine has for caches.
        layer_by_layer: Whether each layer is sent when it is ready, and not all at the end.
        rate_scale: How many times as fast as in the trace the requests arrive.
        progress: Called with the number of requests done, and of all.

    Raises:
        ValueError: An argument is out of range, or contradicts another.
    """
    notes: list[str] = []
    if model is None:
        model = Model(assumptions=("The model is taken to have the shape of Llama 3 70B.",))
    notes += trace.assumptions + model.assumptions
    if prefill_rate is None:
        prefill_rate = _PREFILL_RATE
        notes.append(f"A machine is taken to prefill {prefill_rate:,g} tokens/s.")
    if decode_rate is None:
        decode_rate = _DECODE_RATE
        notes.append(f"A request is taken to decode {decode_rate:,g} tokens/s.")
    layout = lay_out(topology, nodes, bandwidth, latency, prefill_machines, decode_machines, notes)
    if decode_memory is None:
        decode_memory = default_memory(layout.decode, notes)
    if min(each.heads for each in model.caches) < (gpus := len(layout.decode[0].ends)):
        notes.append(
            f"A cache is taken to be spread over {gpus} GPUs with no copies, "
            "though it has fewer heads."
        )
    setup = Setup(
        model=model,
        prefill_machines=tuple(machine.name for machine in layout.prefill),
        decode_machines=tuple(machine.name for machine in layout.decode),
        prefill_rate=checks.positive(prefill_rate, "the prefill rate"),
        decode_rate=checks.positive(decode_rate, "the decode rate"),
        decode_memory=math.floor(checks.positive(decode_memory, "the decode memory")),
        layer_by_layer=bool(layer_by_layer),
        rate_scale=checks.positive(rate_scale, "the rate scale"),
    )
    service = _Service(trace, setup, layout, progress)
    result = Result(setup, service.run(), (), service.peak_memory, tuple(notes))
    return replace(result, links=service.link_use(result.duration))


class _Service:
    """The state of one run. Requests are known by their index in the trace."""

    def __init__(
        self,
        trace: Trace,
        setup: Setup,
        layout: Layout,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._setup = setup
        self._progress = progress
        self._simulation = Simulation()
        self._lanes = Lanes(layout, self._simulation)
        self._requests = Requests.of(trace, setup)
        self._prompt_bytes = setup.model.cache_bytes(trace.prompt_tokens)
        self._final_bytes = setup.model.cache_bytes(trace.prompt_tokens + trace.output_tokens)
        parts = setup.model.layers if setup.layer_by_layer else 1
        # For each part, the fraction of the prefill that remains when that part is ready.
        self._still_to_compute = np.arange(parts)[::-1] / parts
        self._waiting: deque[int] = deque()  # the requests that wait for memory
        self._free = [setup.decode_memory] * len(layout.decode)
        self._sent: Counter[Pair] = Counter()
        self._done = 0
        self.peak_memory = 0

    def run(self) -> Requests:
        requests = self._requests
        order = np.argsort(requests.arrival, kind="stable")
        self._prefill(order.tolist())
        if not requests.first_token.max() < _LONGEST:
            raise ValueError(
                "prefill would go on for decades; check the trace's times and the rates"
            )
        order = order[(requests.output_tokens[order] > 1) & ~requests.too_large[order]]
        self._done = len(requests.arrival) - len(order)
        asks = requests.prefill_start if self._setup.layer_by_layer else requests.first_token
        requests.memory_asked[order] = asks[order]
        for request in order.tolist():
            self._simulation.call_at(float(asks[request]), partial(self._request_memory, request))
        self._simulation.run()
        assert not self._waiting
        assert set(self._free) == {self._setup.decode_memory}
        return requests

    def link_use(self, duration: float) -> tuple[LinkUse, ...]:
        carried: dict[Link, float] = {}
        for pair, size in sorted(self._sent.items()):
            for route in self._lanes.routes(pair):
                for link in route.links:
                    carried[link] = carried.get(link, 0.0) + size / self._lanes.shards[pair]
        uses = (
            LinkUse(link.name, link.bandwidth, size, size / link.bandwidth / duration)
            for link, size in carried.items()
        )
        return tuple(sorted(uses, key=lambda use: -use.utilisation))

    def _prefill(self, order: list[int]) -> None:
        """Schedule all prefills. Nothing later delays them, so this needs no events."""
        requests = self._requests
        arrivals, tokens = requests.arrival.tolist(), requests.prompt_tokens.tolist()
        machines = [(0.0, number) for number in range(len(self._setup.prefill_machines))]
        for request in order:
            free, machine = machines[0]
            start = max(free, arrivals[request])
            end = start + tokens[request] / self._setup.prefill_rate
            heapq.heapreplace(machines, (end, machine))
            requests.prefill_machine[request] = machine
            requests.prefill_start[request], requests.first_token[request] = start, end

    def _need(self, request: int) -> int:
        return int(self._final_bytes[request])

    def _request_memory(self, request: int) -> None:
        self._waiting.append(request)
        self._admit()

    def _admit(self) -> None:
        """Give memory strictly in order, or short requests would starve a long one."""
        while self._waiting and (need := self._need(self._waiting[0])) <= (most := max(self._free)):
            machine = self._free.index(most)
            self._free[machine] -= need
            self.peak_memory = max(self.peak_memory, self._setup.decode_memory - most + need)
            self._transfer(self._waiting.popleft(), machine)

    def _transfer(self, request: int, machine: int) -> None:
        requests, now = self._requests, self._simulation.now
        start, end = requests.prefill_start[request], requests.first_token[request]
        ready = end - (end - start) * self._still_to_compute
        requests.decode_machine[request] = machine
        requests.memory_given[request] = now
        requests.transfer_start[request] = max(now, ready[0])
        pair = int(requests.prefill_machine[request]), machine
        size = int(self._prompt_bytes[request])
        self._sent[pair] += size
        lanes = self._lanes.between(pair)
        shard = size / self._lanes.shards[pair]
        send(self._simulation, lanes, shard, ready, partial(self._decode, request))

    def _decode(self, request: int) -> None:
        requests, now = self._requests, self._simulation.now
        last = now + int(requests.output_tokens[request] - 1) / self._setup.decode_rate
        requests.transfer_end[request] = now
        requests.second_token[request] = now + 1 / self._setup.decode_rate
        requests.last_token[request] = last
        self._simulation.call_at(last, partial(self._finish, request))

    def _finish(self, request: int) -> None:
        self._free[self._requests.decode_machine[request]] += self._need(request)
        self._admit()
        self._done += 1
        if self._progress is not None:
            self._progress(self._done, len(self._requests.arrival))
