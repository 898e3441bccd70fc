"""One round: a greedy plan, bettered where that can pay, and checked against the rule."""

import time
from collections.abc import Iterator

from ringway.scheduler.policy.greedy import greedy, shortfall
from ringway.scheduler.policy.milp import Milp, TooLarge
from ringway.scheduler.policy.rule import Plan, Problem
from ringway.scheduler.policy.search import TOLERANCE, search
from ringway.scheduler.policy.shapes import Mode
from ringway.scheduler.policy.solver import Solver
from ringway.scheduler.policy.workers import Worker

_AT_ONCE = 16  # up to so many workers with room are solved together
_WINDOW = 10
_WINDOWS_WITHOUT_DEADLINE = 4


def plan_round(problem: Problem, solver: Solver, deadline: float | None) -> Plan:
    end = None if deadline is None else time.monotonic() + deadline
    plan = greedy(problem)
    if problem.fault(plan):
        # Laying shares on cards gives up on hard cases, so two orders can disagree on what fits.
        # The most urgent jobs alone are always legal.
        return _most_urgent(problem, plan)
    settled = _is_best(problem, plan)
    if not settled and len(problem.workers) == 1 and not problem.standing:
        found, settled = search(problem, plan)
        plan = plan if found is plan or problem.fault(found) else found
    if not settled and deadline != 0:
        plan = _solve_windows(problem, plan, solver, end)
    return _with_needed_holds(problem, plan) if plan.holds else plan


def _is_best(problem: Problem, plan: Plan) -> bool:
    """Whether each shape has started all that it could have alone, with no choice of how."""
    started = plan.started()
    for shape, fitting in problem.fitting.items():
        if fitting and shape.mode is not Mode.SPANNING:
            sizes = len(shape.capable if shape.mode is Mode.WHOLE else shape.variants)
            most = min(problem.waiting(shape), sum(fitting.values()) // shape.width)
            if sizes > 1 or started[shape] < most:
                return problem.value(plan) > len(problem.free) - TOLERANCE
    return True


def _solve_windows(problem: Problem, plan: Plan, solver: Solver, end: float | None) -> Plan:
    pinned = _pinned(problem, plan)
    with_room = {
        worker
        for shape, fitting in problem.fitting.items()
        if shape.mode is not Mode.SPANNING
        for worker in fitting
    }
    loose = [worker for worker in problem.workers if worker not in pinned]
    full = [worker for worker in loose if worker not in with_room]
    roomy = [worker for worker in loose if worker in with_room]
    best = problem.value(plan)
    for number, window in enumerate(_windows(problem, plan, roomy)):
        late = number == _WINDOWS_WITHOUT_DEADLINE if end is None else time.monotonic() >= end
        if late or solver.busy:
            break
        try:
            programme = Milp(problem, plan, window, full)
        except TooLarge:
            break
        if any(programme.model.gains) and (
            values := solver.solve(programme.model, end, exact=len(window) == len(roomy))
        ):
            found = programme.read(values)
            if (value := problem.value(found)) > best + TOLERANCE and not problem.fault(found):
                plan, best = found, value
    return plan


def _pinned(problem: Problem, plan: Plan) -> set[Worker]:
    """Where the greedy plan stays: it alone places spanning gangs and settles standing holds."""
    settled = {shape for w, shape in problem.standing.items() if plan.holds.get(w) is not shape}
    settled.update(shape for shape in problem.runs if shape.mode is Mode.SPANNING)
    return {
        *problem.standing,
        *(w for w, shape in plan.holds.items() if shape.mode is Mode.SPANNING),
        *(w for w, load in plan.starts.items() if any(run.shape in settled for run, _ in load)),
    }


def _windows(problem: Problem, plan: Plan, workers: list[Worker]) -> Iterator[list[Worker]]:
    """The worst filled first."""
    if len(workers) <= _AT_ONCE:
        yield from [workers] if workers else []
        return

    def unused(worker: Worker) -> float:
        free = sum(x / problem.free[name] for name, x in worker.free.amounts.items() if x)
        return free - problem.value(Plan({worker: plan.starts.get(worker, {})}))

    workers = sorted(workers, key=unused, reverse=True)
    for first in range(0, len(workers), _WINDOW):
        yield workers[first : first + _WINDOW]


def _with_needed_holds(problem: Problem, plan: Plan) -> Plan:
    """A standing hold stays while its job waits. A new one must open some worker to a start."""
    started, holds = plan.started(), {}
    for shape, workers in plan.held().items():
        owed = problem.owed(shape, plan.starts) - started[shape]
        old = [worker for worker in workers if problem.standing.get(worker) is shape]
        new = [worker for worker in workers if problem.standing.get(worker) is not shape]
        if shape.mode is Mode.SPANNING:
            kept = workers if owed > 0 else old
        else:
            new.sort(key=lambda worker: shortfall(worker, shape))
            kept = old[: problem.waiting(shape) - started[shape]] + new[: max(owed - len(old), 0)]
        holds.update(dict.fromkeys(kept, shape))
    return Plan(plan.starts, holds)


def _most_urgent(problem: Problem, plan: Plan) -> Plan:
    top = problem.in_order[0].urgency
    starts = {
        worker: urgent
        for worker, load in plan.starts.items()
        if (urgent := {key: count for key, count in load.items() if key[0].urgency == top})
    }
    holds = {w: shape for w, shape in plan.holds.items() if problem.standing.get(w) is shape}
    return Plan() if problem.fault(Plan(starts, holds)) else Plan(starts, holds)
