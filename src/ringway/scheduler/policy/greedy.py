"""Makes a legal plan quickly: by falling urgency, each job gets the first node that it fits."""

from collections import deque
from itertools import groupby, islice

from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.rule import Plan, Problem, Tier, demand_of, fit
from ringway.scheduler.policy.shapes import Mode, Shape


def greedy(problem: Problem) -> Plan:
    state = _GreedyPass(problem)
    lowest = problem.in_order[-1].urgency
    for urgency, alike in groupby(problem.in_order, key=lambda tier: tier.urgency):
        tiers = [tier for tier in alike if tier.shape not in state.blockers]
        state.guarded = {node for tier in tiers for node in state.old_holds.get(tier.shape, ())}
        tiers.sort(key=lambda tier: tier.shape not in state.old_holds)
        unserved = [(tier.shape, state.serve(tier)) for tier in tiers]
        for shape, count in unserved:
            if count and urgency > lowest and not state.hold(shape, count):
                state.block(shape)
    return state.plan


def shortfall(node: Node, shape: Shape) -> float:
    """Return how far the node is from having room for a piece. The nearest is the one to hold."""
    free = node.free.amounts
    return min(
        max((1 - free.get(name, 0) / amount for name, amount in demand.amounts), default=0)
        for demand in shape.variants
    )


class _GreedyPass:
    """The plan under construction, and the capacity that it leaves on each node."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.plan = problem, Plan()
        self.old_holds = Plan({}, dict(problem.old_holds)).held()
        self.guarded: set[Node] = set()  # held for a job of the present urgency
        self.blockers: set[Shape] = set()
        self._capacities = {node: node.free for node in problem.nodes}
        self._stopped: set[Shape] = set()  # a job did not start, so no later one may
        self._open: dict[tuple[Shape, int], dict[str, deque[Node]]] = {}
        self._holdable: dict[Shape, deque[Node]] = {}
        self._spanning_held: set[Shape] = set()

    def serve(self, tier: Tier) -> int:
        """Start the jobs that fit, and keep old holds for the rest. Return how many remain."""
        shape, left = tier.shape, tier.count
        own = self.old_holds.get(shape, [])
        self.guarded.difference_update(own)
        if shape not in self._stopped and self.problem.fitting[shape]:
            worth = [-self.problem.worth(demand) for demand in shape.variants]
            variants = sorted(range(len(worth)), key=worth.__getitem__)
            for variant in variants if own else ():
                ready = deque(node for node in own if node in self.problem.fitting[shape])
                left -= self._start(tier, variant, ready, left)
            for variant in variants:
                for nodes in self._open_to(shape, variant).values():
                    left -= self._start(tier, variant, nodes, left)
        if not left:
            return 0
        self._stopped.add(shape)
        kept = [node for node in own if self._may_hold(node, shape)]
        if shape.mode is Mode.SINGLE:
            kept = kept[:left]
            left -= len(kept)
        self.plan.holds.update(dict.fromkeys(kept, shape))
        return left

    def hold(self, shape: Shape, count: int) -> bool:
        """Try to hold nodes for `count` jobs. It fails if no capable node would stay open."""
        capable = self.problem.capable[shape]
        most = {Mode.SINGLE: len(capable) - 1, Mode.SPANNING: 1, Mode.WHOLE: 0}[shape.mode]
        if count > most or shape in self._spanning_held:
            return False
        if shape not in self._holdable:
            free = (node for node in capable if self._may_hold(node, shape))
            # A node that is already held for another job is chosen last.
            self._holdable[shape] = deque(
                sorted(free, key=lambda w: (w in self.problem.old_holds, shortfall(w, shape)))
            )
        holdable = self._holdable[shape]
        while holdable and not self._may_hold(holdable[0], shape):
            holdable.popleft()
        candidates = (node for node in holdable if self._may_hold(node, shape))
        if shape.mode is Mode.SPANNING:
            return self._hold_for_gang(shape, list(candidates))
        chosen = list(islice(candidates, count))
        if len(chosen) == count:
            self.plan.holds.update(dict.fromkeys(chosen, shape))
        return len(chosen) == count

    def block(self, shape: Shape) -> None:
        """Limit all less urgent jobs to the shape's gap."""
        self.blockers.add(shape)
        for node in self.problem.capable[shape]:
            if any((capacity := self._capacities[node]).amounts.values()):
                self._capacities[node] = capacity.within(self.problem.gap(node, shape))

    def _hold_for_gang(self, shape: Shape, candidates: list[Node]) -> bool:
        kept = self.plan.held().get(shape, [])
        for group in dict.fromkeys(node.type.group for node in kept or candidates):
            chosen, more = [], (w for w in candidates if w.type.group == group)
            ranks = sum(shape.capable[node.type] for node in kept)
            while ranks < shape.width and (node := next(more, None)):
                chosen.append(node)
                ranks += shape.capable[node.type]
            if ranks >= shape.width:
                self.plan.holds.update(dict.fromkeys(chosen, shape))
                self._spanning_held.add(shape)
                return True
        return False

    def _may_hold(self, node: Node, shape: Shape) -> bool:
        able = shape.mode is Mode.SINGLE and node in self.problem.fitting[shape]
        return not (able or node in self.plan.starts or node in self.plan.holds)

    def _open_to(self, shape: Shape, variant: int) -> dict[str, deque[Node]]:
        """Return the nodes with room for the shape, by group, in the order in which to try them.

        A spanning gang takes the emptiest first, to span few nodes. Other jobs take the fullest.
        """
        if (groups := self._open.get((shape, variant))) is None:
            groups = self._open[shape, variant] = {}
            fitting, sign = self.problem.fitting[shape], -1 if shape.mode is Mode.SPANNING else 1
            old_holds = self.problem.old_holds
            for node in sorted(fitting, key=lambda w: (w in old_holds, sign * fitting[w])):
                groups.setdefault(node.type.group, deque()).append(node)
        return groups

    def _start(self, tier: Tier, variant: int, nodes: deque[Node], jobs: int) -> int:
        """Start up to `jobs` jobs on `nodes`, and return how many.

        A full node is removed from `nodes`, since capacities only shrink.
        """
        shape, wanted = tier.shape, jobs * tier.shape.width
        seen: list[tuple[Node, int]] = []
        found = 0
        while nodes and found < wanted:
            node = nodes.popleft()
            if node in self.guarded:
                seen.append((node, 0))
            elif node not in self.plan.holds and (
                count := fit(node, self._capacities[node], shape, variant, wanted - found)
            ):
                seen.append((node, count))
                found += count
        nodes.extendleft(node for node, _ in reversed(seen))
        pieces = found - found % shape.width
        for node, count in seen:
            if count := min(count, pieces):
                pieces -= count
                load = self.plan.starts.setdefault(node, {})
                load[tier, variant] = load.get((tier, variant), 0) + count
                demand = demand_of(node, shape, variant)
                self._capacities[node] = self._capacities[node].minus(demand, count)
        return found // shape.width
