"""One machine as the server sees it: what it has, what runs on it, and the line to its agent."""

import os
import sys
from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ringway.launch.queue_agent.messages import Attempt, Ended, Event, Gpu, NodeResources, Program
from ringway.scheduler.backend_config import LOCAL
from ringway.scheduler.database import Allocation
from ringway.scheduler.policy import Place, Request
from ringway.scheduler.records import Amounts, WorkerStatus
from ringway.scheduler.server import allocate
from ringway.scheduler.server.jobs import RunningAttempt
from ringway.scheduler.server.line import Line

if TYPE_CHECKING:
    from ringway.launch.backends.client import ClusterNode


class Node:
    def __init__(self, name: str, line: Line) -> None:
        self.name = name
        self.line = line
        self.machine: NodeResources | None = None  # None until an agent first tells
        self.ready = False  # an agent is attached, and we agree with it on what runs
        self.early: list[Event] = []  # heard before it was ready
        self.programs: set[int] = set()  # the jobs whose `Program` its agent has
        self.runs: dict[Attempt, RunningAttempt] = {}
        self.cards: list[Gpu] = []
        self.capacity: Amounts = {}  # counting the cards that are not usable now
        self._load: Counter[int] = Counter()
        # If it is a cluster's node:
        self.carried = name != LOCAL
        self.node: ClusterNode | None = None
        self.our_address = ""  # by which it reaches the server's machine
        self.heard = 0.0  # when its lease was last renewed
        self.silent = False
        self.leaving = False
        self.loss = ""  # how it last went; completes "node2 ..."
        self.leftovers: set[Attempt] = set()  # that may have outlived its last agent,
        self.fence = 0.0  # but not beyond this time

    @property
    def takes_work(self) -> bool:
        return not self.carried or (self.ready and not self.silent and not self.leaving)

    def measure(self, by_hand: Amounts) -> None:
        """Work out the capacity from the agent's report, and from what the user has set."""
        machine = self.machine
        assert machine is not None
        wanted = int(by_hand.get("gpus", len(machine.gpus)))
        # Cards that only the user knows of go by their CUDA indices.
        self.cards = machine.gpus[:wanted] or [
            Gpu(str(index), "", (), "healthy", True, ()) for index in range(wanted)
        ]
        threads = sum(len(core.cpus) for core in machine.cores)
        cpus = min(threads, max(1.0, machine.quota or threads))
        if self.node is not None and self.node.cpus:
            cpus = self.node.cpus
        found = {"cpus": float(cpus), "memory": float(machine.memory)}
        self.capacity = found | by_hand | {"gpus": float(len(self.cards))}

    def is_usable(self, place: int) -> bool:
        return place < len(self.cards) and self.cards[place].usable

    def usable(self) -> Amounts:
        return self.capacity | {"gpus": float(sum(card.usable for card in self.cards))}

    def lost_cards(self) -> tuple[int, set[int]]:
        """Of cards in use but no longer usable: how many are whole, and the labels of the rest."""
        busy, shared = self._cards_in_use()
        lost = {place for place in busy if not self.is_usable(place)}
        labels = {label for label, place in shared.items() if place in lost}
        return len(lost - set(shared.values())), labels

    def free(self) -> Amounts:
        free: Counter[str] = Counter()
        free.update(self.usable() if self.takes_work else {})
        for run in self.runs.values():
            need = run.entry.request.variants[run.seating.variant]
            for seat in run.seating.on(self.name).seats:
                free.subtract(need)
                if lost := sum(not self.is_usable(place) for place in seat.cards):
                    free.update({"gpus": need["gpus"] * lost / len(seat.cards)})
        return {name: max(0.0, round(free[name], 4)) for name in self.capacity}

    def status(self, group: str) -> WorkerStatus:
        if self.ready:
            state = "silent" if self.silent else "ready"
        else:
            state = "starting" if self.line.is_open else "lost"
        cores = self.machine.cores if self.machine else []
        return WorkerStatus(
            self.name,
            group,
            state,
            self.capacity,
            self.free(),
            len(self.runs),
            len(cores),
            len({core.node for core in cores}),
            tuple({"id": card.uuid, "name": card.name, "state": card.state} for card in self.cards),
            tuple(self.problems()),
        )

    def problems(self) -> list[str]:
        found = [self.line.problem, self.machine.problem if self.machine else ""]
        for place, card in enumerate(self.cards):
            if not card.usable:
                found.append(f"GPU {place} is {card.state}: {', '.join(card.reasons)}")
        if not self.carried:
            return [problem for problem in found if problem]
        if not self.line.is_open:
            return [f"{self.name} {self.loss}; its jobs are held until they have surely ended"]
        found.append("it does not answer, and gets no work" * self.silent)
        found.append("its agent is ending" * self.leaving)
        return [f"{self.name}: {problem}" for problem in found if problem]

    def adapt(self, program: Program) -> Program:
        """Put this machine's Python and variables in place of the submitter's."""
        if self.node is None:
            return program
        given = {os.fsdecode(name): os.fsdecode(text) for name, text in program.environment.items()}
        variables = self.node.environment(given).items()
        first, *rest = program.command
        if first == os.fsencode(sys.executable):
            first = os.fsencode(self.node.python)
        environment = {os.fsencode(name): os.fsencode(text) for name, text in variables}
        return replace(program, command=[first, *rest], environment=environment)

    def own(self, end: Ended) -> Ended:
        """Put its name in the reason, where the fault may be its own."""
        if end.attempt in self.leftovers:
            return replace(end, reason=f"its worker was lost: {self.name} {self.loss}")
        if end.result == "lost":
            return replace(end, reason=f"its worker was lost: on {self.name}, {end.reason}")
        if end.result == "gpu-failed" or end.exit_code is None:
            return replace(end, reason=f"on {self.name}, {end.reason}")
        return end

    def seat(self, place: Place, request: Request, variant: int) -> Allocation:
        assert self.machine is not None
        need = request.variants[variant]
        busy, shared = self._cards_in_use() if "gpus" in need else (set(), {})
        hands = allocate.deal_cards(
            self.cards,
            self.machine.bandwidths,
            busy,
            shared,
            ranks=place.ranks,
            gpus=need.get("gpus", 0),
            shares=place.shares,
        )
        chosen = allocate.choose_seats(
            self.machine.cores, self._load, self.cards, hands, need["cpus"]
        )
        return Allocation(self.name, variant, chosen, place.shares)

    def add(self, run: RunningAttempt) -> None:
        self.runs[run.attempt] = run
        self._weigh(run, +1)

    def remove(self, run: RunningAttempt) -> None:
        del self.runs[run.attempt]
        self._weigh(run, -1)

    def _weigh(self, run: RunningAttempt, sign: int) -> None:
        cpus = run.entry.request.variants[run.seating.variant]["cpus"]
        for seat in run.seating.on(self.name).seats:
            for cpu in seat.cpus:
                self._load[cpu] += sign * allocate.weight(cpus, len(seat.cpus))

    def _cards_in_use(self) -> tuple[set[int], dict[int, int]]:
        """Their places, and the place of each of the policy's labels for shared cards."""
        busy: set[int] = set()
        shared: dict[int, int] = {}
        for run in self.runs.values():
            part = run.seating.on(self.name)
            busy.update(place for seat in part.seats for place in seat.cards)
            for label, seat in zip(part.shares, part.seats, strict=False):
                shared[label] = seat.cards[0]
        return busy, shared
