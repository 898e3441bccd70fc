"""The rule as an integer programme, for a window of workers. The rest of the plan stays as it is.

Columns count pieces by worker, run and variant, so the size does not grow with the queue. Priority
is in the rows, and utilisation in the objective. Gangs that span workers are left to the greedy
plan, which keeps them on few.
"""

import math
from collections import Counter, defaultdict

from ringway.scheduler.policy.amounts import Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT
from ringway.scheduler.policy.greedy import shortfall
from ringway.scheduler.policy.rule import Plan, Problem, Run, fit, jobs_held_for, takes
from ringway.scheduler.policy.shapes import Mode, NodeType, Shape
from ringway.scheduler.policy.solver import Model, Terms
from ringway.scheduler.policy.workers import Worker

_GAIN = 1e4  # lifts the objective well above the solver's tolerances
_LARGEST = 4000  # columns and rows, past which no solve would end in time


class TooLarge(Exception):
    pass


class Milp:
    """`full` workers have room for nothing, so they cost nothing to hold."""

    def __init__(
        self, problem: Problem, plan: Plan, window: list[Worker], full: list[Worker]
    ) -> None:
        self.model, self._problem, self._window = Model(), problem, window
        loose = {*window, *full}
        self._fixed = Plan(
            {worker: load for worker, load in plan.starts.items() if worker not in loose},
            {worker: shape for worker, shape in plan.holds.items() if worker not in loose},
        )
        self._starts: dict[Worker, dict[int, tuple[Run, int]]] = {worker: {} for worker in window}
        self._holds: list[tuple[int, Shape, list[Worker]]] = []
        self._serving: dict[Shape, Terms] = {shape: {} for shape in problem.runs}  # in pieces
        self._add_starts()
        self._add_holds(full)
        started, held = self._fixed.started(), self._fixed.held()
        for shape in problem.runs:
            self._add_cuts(shape, started[shape] + jobs_held_for(shape, held.get(shape, [])))

    def read(self, values: list[int]) -> Plan:
        plan = Plan(dict(self._fixed.starts), dict(self._fixed.holds))
        for worker, columns in self._starts.items():
            if load := {key: values[column] for column, key in columns.items() if values[column]}:
                plan.starts[worker] = load
        for column, shape, workers in self._holds:
            if values[column]:
                left = [worker for worker in workers if worker not in plan.holds]
                left.sort(key=lambda worker: shortfall(worker, shape))
                plan.holds.update(dict.fromkeys(left[: values[column]], shape))
        return plan

    def _add_starts(self) -> None:
        pieces = self._fixed.pieces()
        gangs: Counter[tuple[Run, int, str]] = Counter()
        for worker, load in self._fixed.starts.items():
            for (run, variant), count in load.items():
                if run.shape.mode is Mode.WHOLE:
                    gangs[run, variant, worker.kind.group] += count
        for shape, runs in self._problem.runs.items():
            if shape.mode is Mode.SPANNING:
                continue
            room = sum(self._problem.fitting[shape].get(worker, 0) for worker in self._window)
            last_fixed = max((run.before for run in runs if run in pieces), default=-1)
            earlier: tuple[Terms, int] | None = None
            for run in runs:
                left = run.count * shape.width - pieces.get(run, 0)
                if not left or room <= 0:
                    continue
                room -= left
                terms = self._add_run(run, left, gangs)
                self.model.row(terms, left if run.before < last_fixed else 0, left)
                if earlier:  # a run starts only once all of the one before has
                    begun = self.model.column(1)
                    self.model.row(earlier[0] | {begun: -earlier[1]}, least=0)
                    self.model.row(terms | {begun: -left}, most=0)
                earlier = terms, left
                self._serving[shape] |= terms

    def _add_run(self, run: Run, left: int, gangs: Counter[tuple[Run, int, str]]) -> Terms:
        shape, problem = run.shape, self._problem
        parts: defaultdict[tuple[int, str], Terms] = defaultdict(dict)
        for worker in self._window:
            for variant in range(len(shape.variants)) if worker in problem.fitting[shape] else ():
                if most := fit(worker, worker.free, shape, variant, left):
                    gain = _GAIN * problem.worth(takes(worker, shape, variant))
                    column = self.model.column(most, gain)
                    self._starts[worker][column] = run, variant
                    parts[variant, worker.kind.group][column] = 1
        if shape.width > 1:
            for (variant, group), terms in parts.items():
                jobs, outside = self.model.column(run.count), gangs[run, variant, group]
                self.model.row(terms | {jobs: -shape.width}, -outside, -outside)
        self._check_size()
        return {column: 1 for terms in parts.values() for column in terms}

    def _add_holds(self, full: list[Worker]) -> None:
        kinds: dict[NodeType, list[Worker]] = {}
        for worker in full:
            kinds.setdefault(worker.kind, []).append(worker)
        for alike in [*([worker] for worker in self._window), *kinds.values()]:
            first, terms = alike[0], dict[int, float]()
            for shape, fitting in self._problem.fitting.items():
                if (
                    shape.mode is Mode.SINGLE
                    and first.kind in shape.capable
                    and first not in fitting
                ):
                    column = self.model.column(len(alike))
                    terms[column] = self._serving[shape][column] = 1
                    self._holds.append((column, shape, alike))
            self.model.row(terms, most=len(alike))
            if first in self._starts:
                self._limit(first, first.free, math.inf, closed=terms)

    def _add_cuts(self, shape: Shape, served: int) -> None:
        """`served` counts the jobs that the rest of the plan serves."""
        serving, width = self._serving[shape], shape.width
        if shape.mode is Mode.WHOLE:  # a job may lie partly outside the window
            have = sum(n for run, n in self._fixed.pieces().items() if run.shape is shape)
        else:
            have = served * width
        if (owed := self._problem.owed(shape, self._fixed.starts) * width) > have:
            self.model.row(serving, least=owed - have)
        workers = [worker for worker in self._window if worker.kind in shape.capable]
        others = {run.urgency for w in workers for run, _ in self._starts[w].values()}
        possible = sum(self.model.most[column] for column in serving)
        for run in self._problem.runs[shape]:
            wanted = (run.before + run.count) * width - have
            if wanted <= max(owed - have, 0):
                continue
            if run.urgency <= min(others, default=math.inf):
                break
            done = self.model.column(int(wanted <= possible))
            self.model.row(serving | {done: -wanted}, least=0)
            for worker in workers:
                self._limit(worker, self._problem.gap(worker, shape), run.urgency, lifted=done)
            if wanted > possible:
                break

    def _limit(
        self,
        worker: Worker,
        room: Capacity,
        below: float,
        closed: Terms | None = None,
        lifted: int | None = None,
    ) -> None:
        """What starts below an urgency fits the room, unless `lifted`. Nothing, if `closed`."""
        needs = {
            column: takes(worker, run.shape, variant)
            for column, (run, variant) in self._starts[worker].items()
            if run.urgency < below
        }
        uses: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for column, need in needs.items():
            for name, amount in need.amounts:
                uses[name][column] = amount
        for name, amounts in uses.items():
            # Whole multiples of the common divisor make the row both exact and tight.
            step = math.gcd(*amounts.values())
            limit, free = room.amounts.get(name, 0) // step, worker.free.amounts[name] // step
            if lifted is not None and limit >= free:
                continue
            terms = {column: amount // step for column, amount in amounts.items()}
            terms |= dict.fromkeys(closed or (), limit)
            terms |= {} if lifted is None else {lifted: limit - free}
            scale = max(free / 1e6, 1)
            self.model.row({c: x / scale for c, x in terms.items()}, most=limit / scale)
        if worker.shared or any(need.shares for need in needs.values()) or room.cards[0].remains:
            self._limit_cards(worker, room, needs, lifted)
        self._check_size()

    def _limit_cards(
        self, worker: Worker, room: Capacity, needs: dict[int, Demand], lifted: int | None
    ) -> None:
        """Each card is taken whole, or holds shares that add up to no more than is free on it."""
        model, (cards,) = self.model, room.cards
        demand: defaultdict[int, Terms] = defaultdict(dict)  # by size, UNIT being a whole card
        for column, need in needs.items():
            if need.cards or need.shares:
                demand[need.share or UNIT][column] = need.cards or need.shares
        for free in (*cards.remains, *[UNIT] * min(cards.spare, _LARGEST)):
            laid = {size: model.column(free // size) for size in demand if size <= free}
            model.row({column: size for size, column in laid.items()}, most=free)
            for size, column in laid.items():
                demand[size][column] = -1
        for size, terms in demand.items():
            slack = worker.kind.capacity.cards * (UNIT // size)
            model.row(terms | ({} if lifted is None else {lifted: -slack}), most=0)

    def _check_size(self) -> None:
        if len(self.model.most) + len(self.model.rows) > _LARGEST:
            raise TooLarge
