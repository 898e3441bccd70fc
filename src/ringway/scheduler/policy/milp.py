"""The rule as a mixed-integer linear programme, for a window of nodes.

The rest of the plan stays as it is. Columns count pieces by node, tier and variant, so the size
does not grow with the queue. Priority is in the rows, and utilisation in the objective. Gangs that
span nodes are left to the greedy plan, which keeps them on few.
"""

import math
from collections import Counter, defaultdict

from ringway.scheduler.policy.amounts import Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT
from ringway.scheduler.policy.greedy import shortfall
from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.rule import Plan, Problem, Tier, demand_of, fit, jobs_held_for
from ringway.scheduler.policy.shapes import Mode, NodeType, Shape
from ringway.scheduler.policy.solver import Model, Terms

_GAIN = 1e4  # lifts the objective well above the solver's tolerances
_LARGEST = 4000  # columns and rows, past which no solve would end in time


class TooLarge(Exception):
    """The model would take too long to solve."""

    pass


class Milp:
    """Builds the model for the nodes in `window`, and reads a solution back as a plan.

    The `full` nodes have room for nothing, so holding them costs nothing.
    """

    def __init__(self, problem: Problem, plan: Plan, window: list[Node], full: list[Node]) -> None:
        self.model, self._problem, self._window = Model(), problem, window
        movable = {*window, *full}
        self._fixed = Plan(
            {node: load for node, load in plan.starts.items() if node not in movable},
            {node: shape for node, shape in plan.holds.items() if node not in movable},
        )
        self._starts: dict[Node, dict[int, tuple[Tier, int]]] = {node: {} for node in window}
        self._holds: list[tuple[int, Shape, list[Node]]] = []
        self._serving: dict[Shape, Terms] = {shape: {} for shape in problem.tiers}  # in pieces
        self._add_starts()
        self._add_holds(full)
        started, held = self._fixed.started(), self._fixed.held()
        for shape in problem.tiers:
            self._add_cuts(shape, started[shape] + jobs_held_for(shape, held.get(shape, [])))

    def read(self, values: list[int]) -> Plan:
        plan = Plan(dict(self._fixed.starts), dict(self._fixed.holds))
        for node, columns in self._starts.items():
            if load := {key: values[column] for column, key in columns.items() if values[column]}:
                plan.starts[node] = load
        for column, shape, nodes in self._holds:
            if values[column]:
                left = [node for node in nodes if node not in plan.holds]
                left.sort(key=lambda node: shortfall(node, shape))
                plan.holds.update(dict.fromkeys(left[: values[column]], shape))
        return plan

    def _add_starts(self) -> None:
        pieces = self._fixed.pieces()
        gangs: Counter[tuple[Tier, int, str]] = Counter()
        for node, load in self._fixed.starts.items():
            for (tier, variant), count in load.items():
                if tier.shape.mode is Mode.WHOLE:
                    gangs[tier, variant, node.type.group] += count
        for shape, tiers in self._problem.tiers.items():
            if shape.mode is Mode.SPANNING:
                continue
            capacity = sum(self._problem.fitting[shape].get(node, 0) for node in self._window)
            last_fixed = max((tier.before for tier in tiers if tier in pieces), default=-1)
            earlier: tuple[Terms, int] | None = None
            for tier in tiers:
                left = tier.count * shape.width - pieces.get(tier, 0)
                if not left or capacity <= 0:
                    continue
                capacity -= left
                terms = self._add_tier(tier, left, gangs)
                self.model.row(terms, left if tier.before < last_fixed else 0, left)
                if earlier:  # a tier starts only once all of the one before has
                    begun = self.model.column(1)
                    self.model.row(earlier[0] | {begun: -earlier[1]}, least=0)
                    self.model.row(terms | {begun: -left}, most=0)
                earlier = terms, left
                self._serving[shape] |= terms

    def _add_tier(self, tier: Tier, left: int, gangs: Counter[tuple[Tier, int, str]]) -> Terms:
        shape, problem = tier.shape, self._problem
        parts: defaultdict[tuple[int, str], Terms] = defaultdict(dict)
        for node in self._window:
            for variant in range(len(shape.variants)) if node in problem.fitting[shape] else ():
                if most := fit(node, node.free, shape, variant, left):
                    gain = _GAIN * problem.worth(demand_of(node, shape, variant))
                    column = self.model.column(most, gain)
                    self._starts[node][column] = tier, variant
                    parts[variant, node.type.group][column] = 1
        if shape.width > 1:
            for (variant, group), terms in parts.items():
                jobs, outside = self.model.column(tier.count), gangs[tier, variant, group]
                self.model.row(terms | {jobs: -shape.width}, -outside, -outside)
        self._check_size()
        return {column: 1 for terms in parts.values() for column in terms}

    def _add_holds(self, full: list[Node]) -> None:
        types: dict[NodeType, list[Node]] = {}
        for node in full:
            types.setdefault(node.type, []).append(node)
        for alike in [*([node] for node in self._window), *types.values()]:
            first, terms = alike[0], dict[int, float]()
            for shape, fitting in self._problem.fitting.items():
                if (
                    shape.mode is Mode.SINGLE
                    and first.type in shape.capable
                    and first not in fitting
                ):
                    column = self.model.column(len(alike))
                    terms[column] = self._serving[shape][column] = 1
                    self._holds.append((column, shape, alike))
            self.model.row(terms, most=len(alike))
            if first in self._starts:
                self._limit(first, first.free, math.inf, closed=terms)

    def _add_cuts(self, shape: Shape, served: int) -> None:
        """Keep less urgent starts within the shape's gap while any of its tiers is not served.

        `served` counts the jobs that the rest of the plan serves.
        """
        serving, width = self._serving[shape], shape.width
        if shape.mode is Mode.WHOLE:  # a job may lie partly outside the window
            have = sum(n for tier, n in self._fixed.pieces().items() if tier.shape is shape)
        else:
            have = served * width
        if (must_serve := self._problem.must_serve(shape, self._fixed.starts) * width) > have:
            self.model.row(serving, least=must_serve - have)
        nodes = [node for node in self._window if node.type in shape.capable]
        others = {tier.urgency for w in nodes for tier, _ in self._starts[w].values()}
        possible = sum(self.model.most[column] for column in serving)
        for tier in self._problem.tiers[shape]:
            wanted = (tier.before + tier.count) * width - have
            if wanted <= max(must_serve - have, 0):
                continue
            if tier.urgency <= min(others, default=math.inf):
                break
            done = self.model.column(int(wanted <= possible))
            self.model.row(serving | {done: -wanted}, least=0)
            for node in nodes:
                self._limit(node, self._problem.gap(node, shape), tier.urgency, lifted=done)
            if wanted > possible:
                break

    def _limit(
        self,
        node: Node,
        capacity: Capacity,
        below: float,
        closed: Terms | None = None,
        lifted: int | None = None,
    ) -> None:
        """Add rows that make the starts with an urgency under `below` fit in `capacity`.

        The limit is off if the column `lifted` is 1. Nothing may start if a `closed` column is 1.
        """
        demands = {
            column: demand_of(node, tier.shape, variant)
            for column, (tier, variant) in self._starts[node].items()
            if tier.urgency < below
        }
        uses: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for column, demand in demands.items():
            for name, amount in demand.amounts:
                uses[name][column] = amount
        for name, amounts in uses.items():
            # Whole multiples of the common divisor make the row both exact and tight.
            step = math.gcd(*amounts.values())
            limit, free = capacity.amounts.get(name, 0) // step, node.free.amounts[name] // step
            if lifted is not None and limit >= free:
                continue
            terms = {column: amount // step for column, amount in amounts.items()}
            terms |= dict.fromkeys(closed or (), limit)
            terms |= {} if lifted is None else {lifted: limit - free}
            scale = max(free / 1e6, 1)
            self.model.row({c: x / scale for c, x in terms.items()}, most=limit / scale)
        has_shares = node.shared or any(demand.shares for demand in demands.values())
        if has_shares or capacity.gpu_sets[0].remains:
            self._limit_gpus(node, capacity, demands, lifted)
        self._check_size()

    def _limit_gpus(
        self, node: Node, capacity: Capacity, demands: dict[int, Demand], lifted: int | None
    ) -> None:
        """Add rows so that each GPU is either taken whole or holds shares that fit on it."""
        model, (gpus,) = self.model, capacity.gpu_sets
        by_size: defaultdict[int, Terms] = defaultdict(dict)  # by size, UNIT being a whole GPU
        for column, demand in demands.items():
            if demand.whole or demand.shares:
                by_size[demand.share or UNIT][column] = demand.whole or demand.shares
        for free in (*gpus.remains, *[UNIT] * min(gpus.spare, _LARGEST)):
            packed = {size: model.column(free // size) for size in by_size if size <= free}
            model.row({column: size for size, column in packed.items()}, most=free)
            for size, column in packed.items():
                by_size[size][column] = -1
        for size, terms in by_size.items():
            slack = node.type.capacity.whole * (UNIT // size)
            model.row(terms | ({} if lifted is None else {lifted: -slack}), most=0)

    def _check_size(self) -> None:
        if len(self.model.most) + len(self.model.rows) > _LARGEST:
            raise TooLarge
