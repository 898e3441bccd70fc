"""Admission control: a flow that is due waits for memory, and then for a slot on its links.

Queues are in order of priority, then of arrival. Memory goes strictly in that order, or small flows
would starve a large one. A flow takes its slots on all its links at once, so none can deadlock, and
while one of its links is full, other flows may pass it on the rest.
"""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from enum import StrEnum

from ringway._engine import Timeline
from ringway.simulate.parts import AT_GATE, FINISHED, Flow, Link, Memory, State

_Entry = tuple[int, int, Flow]  # the negated priority, the order of arrival, and the flow


class WhenFull(StrEnum):
    """What a flow does when its destination has too little memory."""

    WAIT = "wait"
    RETRY = "retry"
    FAIL = "fail"


class Gate:
    """The queues for memories and limited links. A flow moves only once the gate admits it."""

    def __init__(
        self,
        timeline: Timeline,
        when_full: WhenFull,
        retry_delay: float,
        call_at: Callable[[float, Callable[[], None]], None],
    ) -> None:
        self._timeline = timeline
        self._when_full = when_full
        self._retry_delay = retry_delay
        self._call_at = call_at
        self._numbers = itertools.count()
        self._queues: dict[Link | Memory, list[_Entry]] = defaultdict(list)
        self._entries: dict[Flow, tuple[_Entry, tuple[Link | Memory, ...]]] = {}
        # An ordered set of the resources whose queues may move.
        self._changed: dict[Link | Memory, None] = {}
        # For each memory, the flows that it has refused, with the time of their last try.
        self._refused: dict[Memory, dict[Flow, float]] = defaultdict(dict)
        self._retrying: dict[Flow, float] = {}  # the time of each flow's next try
        self._with_memory: dict[Flow, None] = {}
        self._with_slot: set[Flow] = set()
        self._slots_used: Counter[Link] = Counter()

    def waiting_at(self, link: Link) -> list[Flow]:
        return [flow for _, _, flow in self._queues.get(link, ())]

    def holders(self, of: Link | Memory) -> list[Flow]:
        """Return the flows that hold a slot on the link, or a part of the memory."""
        if isinstance(of, Memory):
            return [flow for flow in self._with_memory if flow._memory is of]
        return sorted((f for f in self._with_slot if of in f._path.limited), key=lambda f: f.number)

    def arrive(self, flow: Flow) -> None:
        """Put a flow that is due into its next queue, or admit it if it needs nothing more."""
        if flow._preempted:
            return
        if flow._memory is not None and flow not in self._with_memory:
            self._enqueue(flow, State.WAITING_FOR_MEMORY, (flow._memory,))
        elif flow._path.limited:
            self._enqueue(flow, State.WAITING_FOR_LINK, flow._path.limited)
        else:
            self._admit(flow)

    def end(self, flow: Flow) -> None:
        """Free the slots of a flow that has ended, and its memory once its `hold` is over."""
        self._withdraw(flow)
        if flow._hold == 0 or self._timeline.stage(flow.number) != FINISHED:
            self.release(flow)
        elif flow._hold < math.inf:
            self._call_at(self._timeline.now + flow._hold, lambda: self.release(flow))

    def preempt(self, flow: Flow) -> None:
        if self._timeline.stage(flow.number) < FINISHED:
            flow._preempted = True
            self._timeline.hold(flow.number)
            self._withdraw(flow)

    def resume(self, flow: Flow) -> None:
        was_preempted, flow._preempted = flow._preempted, False
        if was_preempted and self._timeline.stage(flow.number) == AT_GATE:
            self.arrive(flow)

    def release(self, flow: Flow) -> None:
        """Free a flow's memory: now if the flow has ended, and otherwise when it does."""
        flow._hold = 0
        if flow not in self._with_memory or self._timeline.stage(flow.number) < FINISHED:
            return
        assert flow._memory is not None
        del self._with_memory[flow]
        flow._memory.free += flow._memory_bytes
        self._changed[flow._memory] = None
        # Retries are scheduled only when memory is freed, so that a hopeless wait shows as stuck.
        for waiter, tried in self._refused.pop(flow._memory, {}).items():
            delays = max(math.ceil((self._timeline.now - tried) / self._retry_delay - 1e-9), 1)
            self._retry(waiter, max(tried + delays * self._retry_delay, self._timeline.now))

    def dispatch(self) -> bool:
        """Admit the flows that can go now. Return whether any queue had changed."""
        if not self._changed:
            return False
        for memory in [resource for resource in self._changed if isinstance(resource, Memory)]:
            self._give_memory(memory)
        links = [resource for resource in self._changed if isinstance(resource, Link)]
        self._changed.clear()
        admitted = []
        for _, _, flow in heapq.merge(*map(self._while_slots, links)):
            if flow not in self._with_slot and all(map(self._has_slot, flow._path.limited)):
                self._with_slot.add(flow)
                self._slots_used.update(flow._path.limited)
                admitted.append(flow)
        for flow in admitted:
            self._dequeue(flow)
            self._admit(flow)
        return True

    def _give_memory(self, memory: Memory) -> None:
        queue = self._queues[memory]
        while queue:
            flow = queue[0][2]
            fits = flow._memory_bytes <= memory.free
            if (
                not fits
                and self._when_full is WhenFull.WAIT
                and flow._memory_bytes <= memory.capacity
            ):
                break
            self._dequeue(flow)
            if fits:
                memory.free -= flow._memory_bytes
                self._with_memory[flow] = None
                self.arrive(flow)
            elif self._when_full is WhenFull.FAIL:
                flow._gate_state = State.OUT_OF_MEMORY
                self._timeline.cancel(flow.number)
            elif flow._memory_bytes <= memory.capacity:
                self._refused[memory][flow] = self._timeline.now

    def _retry(self, flow: Flow, at: float) -> None:
        def again() -> None:
            if self._retrying.get(flow) == at:
                del self._retrying[flow]
                self.arrive(flow)

        self._retrying[flow] = at
        self._call_at(at, again)

    def _has_slot(self, link: Link) -> bool:
        return link.limit is None or self._slots_used[link] < link.limit

    def _while_slots(self, link: Link) -> Iterator[_Entry]:
        return itertools.takewhile(lambda _: self._has_slot(link), self._queues[link])

    def _admit(self, flow: Flow) -> None:
        flow._gate_state = None
        self._timeline.admit(flow.number)

    def _enqueue(self, flow: Flow, wait: State, resources: tuple[Link | Memory, ...]) -> None:
        flow._gate_state = wait
        entry = (-flow.priority, next(self._numbers), flow)
        self._entries[flow] = (entry, resources)
        for resource in resources:
            insort(self._queues[resource], entry)
            self._changed[resource] = None

    def _dequeue(self, flow: Flow) -> None:
        entry, resources = self._entries.pop(flow, (None, ()))
        for resource in resources:
            queue = self._queues[resource]
            del queue[bisect_left(queue, entry)]  # type: ignore[type-var]

    def _withdraw(self, flow: Flow) -> None:
        """Remove a flow from its queues, and free its slots."""
        self._dequeue(flow)
        if flow._memory is not None:
            self._refused[flow._memory].pop(flow, None)
            self._retrying.pop(flow, None)
            self._changed[flow._memory] = None  # the flow may have blocked the queue
        if flow in self._with_slot:
            self._with_slot.remove(flow)
            self._slots_used.subtract(flow._path.limited)
            self._changed |= dict.fromkeys(flow._path.limited)
