"""What a flow waits for once it is due: memory at its destination, then a turn on its links.

Queues are in order of priority, then of arrival. Memory goes strictly in that order, or small
flows would starve a large one. A flow takes its turn on all its links at once, so none can
deadlock, and while one of them is full, others may pass it on the rest.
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

_Ticket = tuple[int, int, Flow]  # minus its priority, and when it came


class WhenFull(StrEnum):
    """What a flow does when its destination has too little memory."""

    WAIT = "wait"
    RETRY = "retry"
    FAIL = "fail"


class Gate:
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
        self._queues: dict[Link | Memory, list[_Ticket]] = defaultdict(list)
        self._tickets: dict[Flow, tuple[_Ticket, tuple[Link | Memory, ...]]] = {}
        self._stirred: dict[Link | Memory, None] = {}  # whose queues may move; ordered
        self._refused: dict[Memory, dict[Flow, float]] = defaultdict(dict)  # with the last try
        self._retrying: dict[Flow, float] = {}  # with the next
        self._with_memory: dict[Flow, None] = {}
        self._with_turn: set[Flow] = set()
        self._turns: Counter[Link] = Counter()

    def waiting_at(self, link: Link) -> list[Flow]:
        return [flow for _, _, flow in self._queues.get(link, ())]

    def holders(self, of: Link | Memory) -> list[Flow]:
        if isinstance(of, Memory):
            return [flow for flow in self._with_memory if flow._memory is of]
        return sorted((f for f in self._with_turn if of in f._path.limited), key=lambda f: f.number)

    def arrive(self, flow: Flow) -> None:
        if flow._preempted:
            return
        if flow._memory is not None and flow not in self._with_memory:
            self._join(flow, State.WAITING_FOR_MEMORY, (flow._memory,))
        elif flow._path.limited:
            self._join(flow, State.WAITING_FOR_LINK, flow._path.limited)
        else:
            self._admit(flow)

    def end(self, flow: Flow) -> None:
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
        flow._hold = 0
        if flow not in self._with_memory or self._timeline.stage(flow.number) < FINISHED:
            return
        assert flow._memory is not None
        del self._with_memory[flow]
        flow._memory.free += flow._need
        self._stirred[flow._memory] = None
        # Tries that cannot succeed are not simulated, so a hopeless wait is found out.
        for waiter, tried in self._refused.pop(flow._memory, {}).items():
            delays = max(math.ceil((self._timeline.now - tried) / self._retry_delay - 1e-9), 1)
            self._retry(waiter, max(tried + delays * self._retry_delay, self._timeline.now))

    def dispatch(self) -> bool:
        """Let in those whose turn it is. Says whether any queue had to be looked at."""
        if not self._stirred:
            return False
        for memory in [place for place in self._stirred if isinstance(place, Memory)]:
            self._give_memory(memory)
        links = [place for place in self._stirred if isinstance(place, Link)]
        self._stirred.clear()
        admitted = []
        for _, _, flow in heapq.merge(*map(self._while_open, links)):
            if flow not in self._with_turn and all(map(self._is_open, flow._path.limited)):
                self._with_turn.add(flow)
                self._turns.update(flow._path.limited)
                admitted.append(flow)
        for flow in admitted:
            self._leave_queues(flow)
            self._admit(flow)
        return True

    def _give_memory(self, memory: Memory) -> None:
        queue = self._queues[memory]
        while queue:
            flow = queue[0][2]
            fits = flow._need <= memory.free
            if not fits and self._when_full is WhenFull.WAIT and flow._need <= memory.capacity:
                break
            self._leave_queues(flow)
            if fits:
                memory.free -= flow._need
                self._with_memory[flow] = None
                self.arrive(flow)
            elif self._when_full is WhenFull.FAIL:
                flow._wait = State.OUT_OF_MEMORY
                self._timeline.cancel(flow.number)
            elif flow._need <= memory.capacity:
                self._refused[memory][flow] = self._timeline.now

    def _retry(self, flow: Flow, at: float) -> None:
        def again() -> None:
            if self._retrying.get(flow) == at:
                del self._retrying[flow]
                self.arrive(flow)

        self._retrying[flow] = at
        self._call_at(at, again)

    def _is_open(self, link: Link) -> bool:
        return link.limit is None or self._turns[link] < link.limit

    def _while_open(self, link: Link) -> Iterator[_Ticket]:
        return itertools.takewhile(lambda _: self._is_open(link), self._queues[link])

    def _admit(self, flow: Flow) -> None:
        flow._wait = None
        self._timeline.admit(flow.number)

    def _join(self, flow: Flow, wait: State, places: tuple[Link | Memory, ...]) -> None:
        flow._wait = wait
        ticket = (-flow.priority, next(self._numbers), flow)
        self._tickets[flow] = (ticket, places)
        for place in places:
            insort(self._queues[place], ticket)
            self._stirred[place] = None

    def _leave_queues(self, flow: Flow) -> None:
        ticket, places = self._tickets.pop(flow, (None, ()))
        for place in places:
            queue = self._queues[place]
            del queue[bisect_left(queue, ticket)]  # type: ignore[type-var]

    def _withdraw(self, flow: Flow) -> None:
        """From its queues and its links."""
        self._leave_queues(flow)
        if flow._memory is not None:
            self._refused[flow._memory].pop(flow, None)
            self._retrying.pop(flow, None)
            self._stirred[flow._memory] = None  # it may have been at the head
        if flow in self._with_turn:
            self._with_turn.remove(flow)
            self._turns.subtract(flow._path.limited)
            self._stirred |= dict.fromkeys(flow._path.limited)
