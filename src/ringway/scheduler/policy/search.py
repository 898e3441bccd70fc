"""The best plan for a lone worker, by branch and bound. It is usually found long before a solver
would have read the problem. No hold is of any use there.
"""

from ringway.scheduler.policy.amounts import Capacity
from ringway.scheduler.policy.rule import Plan, Problem, Run
from ringway.scheduler.policy.shapes import Shape

TOLERANCE = 1e-9  # a plan must be better by this much to replace another
_STEPS = 2000

Chosen = tuple[tuple[tuple[Run, int], int], ...]
Shapes = tuple[Shape, ...]


def search(problem: Problem, plan: Plan) -> tuple[Plan, bool]:
    """A plan no worse than `plan`, and whether it is known to be the best."""
    (worker,), runs, free = problem.workers, problem.in_order, problem.free
    wanted = {
        name
        for shape, fitting in problem.fitting.items()
        for need in shape.variants
        for name, _ in need.amounts
        if fitting and name in free
    }
    scales = [(name, amount) for name, amount in free.items() if name in wanted]
    best, steps = problem.value(plan), 0
    # The run and variant to decide on, and how many of that run have started; then the shapes that
    # were left unserved at this urgency, and at any.
    stack: list[tuple[int, int, int, Capacity, float, Shapes, Shapes, Chosen]]
    stack = [(0, 0, 0, worker.free, 0.0, (), (), ())]
    while stack:
        index, variant, done, room, value, fresh, stuck, chosen = stack.pop()
        if value > best + TOLERANCE:
            best, plan = value, Plan({worker: dict(chosen)})
        run = runs[index]
        if variant == len(run.shape.variants):
            if done < run.count and run.shape not in stuck:
                fresh, stuck = (*fresh, run.shape), (*stuck, run.shape)
            if (index := index + 1) == len(runs):
                continue
            if runs[index].urgency < run.urgency:
                for shape in fresh:
                    room = room.within(problem.gap(worker, shape))
                fresh = ()
            run, variant, done = runs[index], 0, 0
        if value + sum(room.amounts[name] / total for name, total in scales) <= best + TOLERANCE:
            continue
        need = run.shape.variants[variant]
        most = 0 if run.shape in stuck else room.fit(need, run.count - done)
        if (steps := steps + most + 1) > _STEPS:
            return plan, False
        stack.append((index, variant + 1, done, room, value, fresh, stuck, chosen))
        for count in range(1, most + 1):
            after = (room.minus(need, count), value + count * problem.worth(need), fresh, stuck)
            stack.append(
                (index, variant + 1, done + count, *after, (*chosen, ((run, variant), count)))
            )
    return plan, True
