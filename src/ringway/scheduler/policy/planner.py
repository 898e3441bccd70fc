"""Plans one round: makes a greedy plan, improves it where that can pay, and checks the result."""

import time
from collections.abc import Iterator

from ringway.scheduler.policy.greedy import greedy, shortfall
from ringway.scheduler.policy.milp import Milp, TooLarge
from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.rule import Plan, Problem
from ringway.scheduler.policy.search import TOLERANCE, search
from ringway.scheduler.policy.shapes import Mode
from ringway.scheduler.policy.solver import Solver

_AT_ONCE = 16  # up to this many nodes with room are solved together
_WINDOW = 10
_WINDOWS_WITHOUT_DEADLINE = 4


def plan_round(problem: Problem, solver: Solver, deadline: float | None) -> Plan:
    """Return a legal plan. The solver gets `deadline` seconds, or with None bounded work."""
    end = None if deadline is None else time.monotonic() + deadline
    plan = greedy(problem)
    if problem.violation(plan):
        # `gpus.pack` gives up on hard cases, so two orders can disagree on which shares fit.
        # The most urgent jobs alone are always legal.
        return _most_urgent(problem, plan)
    settled = _is_best(problem, plan)
    if not settled and len(problem.nodes) == 1 and not problem.old_holds:
        found, settled = search(problem, plan)
        plan = plan if found is plan or problem.violation(found) else found
    if not settled and deadline != 0:
        plan = _solve_windows(problem, plan, solver, end)
    return _with_needed_holds(problem, plan) if plan.holds else plan


def _is_best(problem: Problem, plan: Plan) -> bool:
    """Return whether the plan is known to be optimal without a search.

    That is so if each shape starts all that it could alone, with no choice of how, or if the plan
    uses all that is free.
    """
    started = plan.started()
    for shape, fitting in problem.fitting.items():
        if fitting and shape.mode is not Mode.SPANNING:
            sizes = len(shape.capable if shape.mode is Mode.WHOLE else shape.variants)
            most = min(problem.waiting(shape), sum(fitting.values()) // shape.width)
            if sizes > 1 or started[shape] < most:
                return problem.value(plan) > len(problem.free) - TOLERANCE
    return True


def _solve_windows(problem: Problem, plan: Plan, solver: Solver, end: float | None) -> Plan:
    """Improve the plan with the solver, one window of nodes at a time, until `end`."""
    pinned = _pinned(problem, plan)
    with_room = {
        node
        for shape, fitting in problem.fitting.items()
        if shape.mode is not Mode.SPANNING
        for node in fitting
    }
    movable = [node for node in problem.nodes if node not in pinned]
    full = [node for node in movable if node not in with_room]
    not_full = [node for node in movable if node in with_room]
    best = problem.value(plan)
    for number, window in enumerate(_windows(problem, plan, not_full)):
        late = number == _WINDOWS_WITHOUT_DEADLINE if end is None else time.monotonic() >= end
        if late or solver.busy:
            break
        try:
            milp = Milp(problem, plan, window, full)
        except TooLarge:
            break
        if any(milp.model.gains) and (
            values := solver.solve(milp.model, end, exact=len(window) == len(not_full))
        ):
            found = milp.read(values)
            if (value := problem.value(found)) > best + TOLERANCE and not problem.violation(found):
                plan, best = found, value
    return plan


def _pinned(problem: Problem, plan: Plan) -> set[Node]:
    """Return the nodes that keep the greedy plan, which alone handles spanning gangs and holds."""
    settled = {shape for w, shape in problem.old_holds.items() if plan.holds.get(w) is not shape}
    settled.update(shape for shape in problem.tiers if shape.mode is Mode.SPANNING)
    return {
        *problem.old_holds,
        *(w for w, shape in plan.holds.items() if shape.mode is Mode.SPANNING),
        *(w for w, load in plan.starts.items() if any(tier.shape in settled for tier, _ in load)),
    }


def _windows(problem: Problem, plan: Plan, nodes: list[Node]) -> Iterator[list[Node]]:
    """Split the nodes into windows, the worst filled first."""
    if len(nodes) <= _AT_ONCE:
        yield from [nodes] if nodes else []
        return

    def unused(node: Node) -> float:
        free = sum(x / problem.free[name] for name, x in node.free.amounts.items() if x)
        return free - problem.value(Plan({node: plan.starts.get(node, {})}))

    nodes = sorted(nodes, key=unused, reverse=True)
    for first in range(0, len(nodes), _WINDOW):
        yield nodes[first : first + _WINDOW]


def _with_needed_holds(problem: Problem, plan: Plan) -> Plan:
    """Drop the holds that serve no purpose.

    An old hold stays while its job waits. A new one stays only if some start depends on it.
    """
    started, holds = plan.started(), {}
    for shape, nodes in plan.held().items():
        must_serve = problem.must_serve(shape, plan.starts) - started[shape]
        old = [node for node in nodes if problem.old_holds.get(node) is shape]
        new = [node for node in nodes if problem.old_holds.get(node) is not shape]
        if shape.mode is Mode.SPANNING:
            kept = nodes if must_serve > 0 else old
        else:
            new.sort(key=lambda node: shortfall(node, shape))
            kept = old[: problem.waiting(shape) - started[shape]]
            kept += new[: max(must_serve - len(old), 0)]
        holds.update(dict.fromkeys(kept, shape))
    return Plan(plan.starts, holds)


def _most_urgent(problem: Problem, plan: Plan) -> Plan:
    """Reduce the plan to its most urgent starts and its old holds."""
    top = problem.in_order[0].urgency
    starts = {
        node: urgent
        for node, load in plan.starts.items()
        if (urgent := {key: count for key, count in load.items() if key[0].urgency == top})
    }
    holds = {w: shape for w, shape in plan.holds.items() if problem.old_holds.get(w) is shape}
    return Plan() if problem.violation(Plan(starts, holds)) else Plan(starts, holds)
