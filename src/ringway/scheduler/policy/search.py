"""Finds the best plan for a single node, by branch and bound.

That usually ends long before a solver would have read the problem. Holds have no use on one node.
"""

from ringway.scheduler.policy.amounts import Capacity
from ringway.scheduler.policy.rule import Plan, Problem, Tier
from ringway.scheduler.policy.shapes import Shape

TOLERANCE = 1e-9  # a plan must be better by this much to replace another
_STEPS = 2000

Chosen = tuple[tuple[tuple[Tier, int], int], ...]
Shapes = tuple[Shape, ...]


def search(problem: Problem, plan: Plan) -> tuple[Plan, bool]:
    """Return a plan no worse than `plan`, and whether it is known to be the best."""
    (node,), tiers, free = problem.nodes, problem.in_order, problem.free
    wanted = {
        name
        for shape, fitting in problem.fitting.items()
        for demand in shape.variants
        for name, _ in demand.amounts
        if fitting and name in free
    }
    scales = [(name, amount) for name, amount in free.items() if name in wanted]
    best, steps = problem.value(plan), 0
    # An entry has the tier and variant to decide on, the tier's started tasks, the capacity left,
    # the value so far, the shapes left unserved at this urgency and at any, and the choices made.
    stack: list[tuple[int, int, int, Capacity, float, Shapes, Shapes, Chosen]]
    stack = [(0, 0, 0, node.free, 0.0, (), (), ())]
    while stack:
        index, variant, done, capacity, value, fresh, stopped, chosen = stack.pop()
        if value > best + TOLERANCE:
            best, plan = value, Plan({node: dict(chosen)})
        tier = tiers[index]
        if variant == len(tier.shape.variants):
            if done < tier.count and tier.shape not in stopped:
                fresh, stopped = (*fresh, tier.shape), (*stopped, tier.shape)
            if (index := index + 1) == len(tiers):
                continue
            if tiers[index].urgency < tier.urgency:
                for shape in fresh:
                    capacity = capacity.within(problem.gap(node, shape))
                fresh = ()
            tier, variant, done = tiers[index], 0, 0
        bound = value + sum(capacity.amounts[name] / total for name, total in scales)
        if bound <= best + TOLERANCE:
            continue
        demand = tier.shape.variants[variant]
        most = 0 if tier.shape in stopped else capacity.fit(demand, tier.count - done)
        if (steps := steps + most + 1) > _STEPS:
            return plan, False
        stack.append((index, variant + 1, done, capacity, value, fresh, stopped, chosen))
        for count in range(1, most + 1):
            left, total = capacity.minus(demand, count), value + count * problem.worth(demand)
            more = (*chosen, ((tier, variant), count))
            stack.append((index, variant + 1, done + count, left, total, fresh, stopped, more))
    return plan, True
