"""One round's problem, a plan for it, and whether the plan is legal."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ringway.scheduler.policy import gaps
from ringway.scheduler.policy.amounts import MANY, NO_ROOM, Capacity, Demand
from ringway.scheduler.policy.shapes import Mode, NodeType, Shape
from ringway.scheduler.policy.workers import Worker

Runs = Callable[[Shape, int], Iterable[tuple[int, int]]]


class Run(NamedTuple):
    """Waiting jobs of one shape and one urgency."""

    shape: Shape
    urgency: int
    count: int  # type: ignore[assignment]
    before: int  # more urgent jobs of the shape


Load = dict[tuple[Run, int], int]  # pieces, by run and variant


@dataclass
class Plan:
    starts: dict[Worker, Load] = field(default_factory=dict)
    holds: dict[Worker, Shape] = field(default_factory=dict)

    def pieces(self) -> dict[Run, int]:
        found: dict[Run, int] = {}
        for load in self.starts.values():
            for (run, _), count in load.items():
                found[run] = found.get(run, 0) + count
        return found

    def started(self) -> Counter[Shape]:
        found: Counter[Shape] = Counter()
        for run, count in self.pieces().items():
            found[run.shape] += count // run.shape.width
        return found

    def held(self) -> dict[Shape, list[Worker]]:
        found: dict[Shape, list[Worker]] = {}
        for worker, shape in self.holds.items():
            found.setdefault(shape, []).append(worker)
        return found


def jobs_held_for(shape: Shape, workers: list[Worker]) -> int:
    if shape.mode is Mode.SINGLE:
        return len(workers)
    return int(sum(shape.capable.get(worker.kind, 0) for worker in workers) >= shape.width)


def takes(worker: Worker, shape: Shape, variant: int) -> Demand:
    return worker.kind.capacity if shape.mode is Mode.WHOLE else shape.variants[variant]


def fit(worker: Worker, room: Capacity, shape: Shape, variant: int, most: int) -> int:
    """How many pieces fit in `room`, a part of the worker."""
    if shape.mode is not Mode.WHOLE:
        return room.fit(shape.variants[variant], most)
    if worker.running or not worker.free.fit(shape.variants[variant], 1):
        return 0
    return room.fit(worker.kind.capacity, min(most, 1))


class Problem:
    """`runs(shape, n)` gives the urgencies of the shape's first n jobs, with their counts."""

    def __init__(
        self,
        kinds: Mapping[NodeType, list[Worker]],
        shapes: Iterable[Shape],
        runs: Runs,
        standing: Mapping[Worker, Shape],
        fill_gaps: bool,
    ) -> None:
        self.workers = [worker for alike in kinds.values() for worker in alike]
        self.standing = standing  # the holds of the round before
        self.capable: dict[Shape, list[Worker]] = {}
        self.fitting: dict[Shape, dict[Worker, int]] = {}  # a bound on the pieces that fit now
        self.runs: dict[Shape, list[Run]] = {}
        self._fill_gaps = fill_gaps
        self._gaps: dict[tuple[Worker, Shape], Capacity] = {}
        for shape in shapes:
            capable = [worker for kind in shape.capable for worker in kinds[kind]]
            fitting = _fitting(shape, capable)
            # One job more than could be served tells that the shape still blocks.
            most = sum(fitting.values()) // shape.width + len(capable) + 1
            found, before = [], 0
            for urgency, count in runs(shape, most):
                found.append(Run(shape, urgency, count, before))
                before += count
            if found:
                self.capable[shape], self.fitting[shape], self.runs[shape] = capable, fitting, found

    def waiting(self, shape: Shape) -> int:
        return self.runs[shape][-1].before + self.runs[shape][-1].count

    def gap(self, worker: Worker, shape: Shape) -> Capacity:
        if (room := self._gaps.get((worker, shape))) is None:
            room = gaps.gap(worker, shape) if self._fill_gaps else NO_ROOM
            self._gaps[worker, shape] = room
        return room

    @cached_property
    def in_order(self) -> list[Run]:
        """By urgency, and then the largest first, which packs best."""
        size = {shape: max(map(self.worth, shape.variants)) * shape.width for shape in self.runs}
        runs = (run for runs in self.runs.values() for run in runs)
        return sorted(runs, key=lambda run: (-run.urgency, -size[run.shape]))

    @cached_property
    def free(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for worker in self.workers:
            for name, amount in worker.free.amounts.items():
                if amount:
                    found[name] = found.get(name, 0) + amount
        return found

    def worth(self, need: Demand) -> float:
        return sum(amount / self.free[name] for name, amount in need.amounts if name in self.free)

    def value(self, plan: Plan) -> float:
        """What is maximised: the sum over resources of newly used / free in the cluster."""
        return sum(
            count * self.worth(takes(worker, run.shape, variant))
            for worker, load in plan.starts.items()
            for (run, variant), count in load.items()
        )

    def owed(self, shape: Shape, starts: Mapping[Worker, Load]) -> int:
        """How many of the shape's jobs must be started or held for, if these starts are made."""
        cut = top = self.runs[shape][0].urgency  # jobs above the cut must be served
        for worker in self.capable[shape]:
            lower = [item for item in starts.get(worker, {}).items() if item[0][0].urgency < cut]
            if lower:
                lower.sort(key=lambda item: item[0][0].urgency)
                if misfit := _first_misfit(worker, self.gap(worker, shape), lower):
                    cut = misfit.urgency
        return 0 if cut == top else sum(run.count for run in self.runs[shape] if run.urgency > cut)

    def fault(self, plan: Plan) -> str | None:
        """The part of the rule that the plan breaks."""
        gangs: Counter[tuple[Run, int, str]] = Counter()
        for worker, load in plan.starts.items():
            if _first_misfit(worker, worker.free, load.items()):
                return f"too much starts on {worker.name}"
            for (run, variant), count in load.items():
                if worker not in self.fitting[run.shape]:
                    return f"{worker.name} is not capable of what starts on it"
                if run.shape.width > 1:
                    gangs[run, variant, worker.kind.group] += count
        if any(count % run.shape.width for (run, _, _), count in gangs.items()):
            return "a part of a gang starts"
        started, held = plan.started(), plan.held()
        for run, count in plan.pieces().items():
            if count != min(run.count, started[run.shape] - run.before) * run.shape.width:
                return "jobs of one shape start out of order"
        for worker, shape in plan.holds.items():
            able = shape.mode is Mode.SINGLE and worker in self.fitting[shape]
            capable = shape.mode is not Mode.WHOLE and worker.kind in shape.capable
            if able or not capable or worker in plan.starts:
                return f"{worker.name} may not be held"
        for shape in self.runs:
            served = started[shape] + jobs_held_for(shape, held.get(shape, []))
            if served < self.waiting(shape) and served < self.owed(shape, plan.starts):
                return "less urgent jobs take more than the gap"
        return None


def _fitting(shape: Shape, capable: list[Worker]) -> dict[Worker, int]:
    found, variants = {}, range(len(shape.variants))
    for worker in capable:
        count, free = 0, worker.free
        for variant in variants:
            count += fit(worker, free, shape, variant, MANY)
        if count:
            found[worker] = count
    return found if sum(found.values()) >= shape.width else {}


def _first_misfit(
    worker: Worker, room: Capacity, load: Iterable[tuple[tuple[Run, int], int]]
) -> Run | None:
    for (run, variant), count in load:
        if fit(worker, room, run.shape, variant, count) < count:
            return run
        room = room.minus(takes(worker, run.shape, variant), count)
    return None
