"""Computes a shape's gap: what its jobs could not use even with a whole node to themselves."""

import math
from functools import lru_cache

from ringway.scheduler.policy.amounts import GPUS, NO_CAPACITY, Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT, Gpus
from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.shapes import Mode, Shape

_STEPS = 20_000  # mixes of variants tried for one resource


def gap(node: Node, shape: Shape) -> Capacity:
    """Return the shape's gap on the node, less what running jobs of other shapes use."""
    if shape.mode is not Mode.SINGLE:
        return NO_CAPACITY
    empty = empty_gap(shape.variants, node.type.capacity)
    amounts, whole = empty.amounts.copy(), 0
    for (_, parsed, variant), ranks in node.running.items():
        if parsed.shape is not shape:
            whole += parsed.demands[variant].whole * ranks
            for name, amount in parsed.demands[variant].amounts:
                amounts[name] = max(amounts.get(name, 0) - amount * ranks, 0)
    gpus = empty.gpu_sets[0]
    if not amounts.get(GPUS):
        gpus = Gpus(0)
    elif any(demand.shares for demand in shape.variants):
        gpus = _reduced(gpus, empty.amounts[GPUS] - amounts[GPUS])
    else:
        # The shape needs whole GPUs, so any share keeps it off that entire GPU.
        remains = tuple(UNIT - node.shared[label] for label in node.labels)
        spare = gpus.spare - whole - len(remains)
        gpus = Gpus(spare, remains) if spare >= 0 else Gpus(0)
    return Capacity(amounts, (gpus,))


@lru_cache(maxsize=4096)
def empty_gap(variants: tuple[Demand, ...], total: Demand) -> Capacity:
    """Return the gap of a shape with these variants on an empty node of size `total`."""
    capacity = Capacity.of(total)
    amounts = {name: x - _most_used(capacity, variants, name) for name, x in total.amounts}
    if not any(demand.shares for demand in variants):
        return Capacity(amounts, (Gpus(amounts.get(GPUS, 0) // UNIT),))
    spare, remains = total.whole, []
    for demand in variants:
        count = capacity.fit(demand)
        spare -= demand.whole * count
        if demand.shares:
            each = UNIT // demand.share
            full, rest = divmod(demand.shares * count, each)
            spare -= full + (rest > 0)
            remains += [UNIT % demand.share] * full + [UNIT - rest * demand.share] * (rest > 0)
    # The free parts of GPUs depend on the mix, so with several variants only unused GPUs count.
    return Capacity(amounts, (Gpus(max(spare, 0), tuple(remains) if len(variants) == 1 else ()),))


def _most_used(capacity: Capacity, variants: tuple[Demand, ...], name: str) -> int:
    """Return the most of a resource that any mix of the variants uses.

    With too many mixes to try, return an upper bound, which narrows the gap.
    """
    users = sorted(
        (n for n in variants if name in dict(n.amounts) and capacity.fit(n)), key=capacity.fit
    )
    if not users:
        return 0
    sizes, total = [dict(demand.amounts)[name] for demand in users], capacity.amounts[name]
    apart = sum(capacity.fit(demand) * size for demand, size in zip(users, sizes, strict=True))
    bound = min(total - total % math.gcd(*sizes), apart)
    best, steps, stack = 0, 0, [(0, capacity)]
    while stack and best < bound:
        index, left = stack.pop()
        count = left.fit(users[index])
        best = max(best, total - left.amounts[name] + count * sizes[index])
        if index + 1 < len(users):
            if (steps := steps + count + 1) > _STEPS:
                return bound
            stack += [(index + 1, left.minus(users[index], n)) for n in range(count + 1)]
    return best


def _reduced(gpus: Gpus, amount: int) -> Gpus:
    """Return the GPUs with `amount` taken off the emptiest ones."""
    whole = min(gpus.spare, amount // UNIT)
    spare, amount = gpus.spare - whole, amount - whole * UNIT
    if spare and amount:
        return Gpus(spare - 1, (*gpus.remains, UNIT - amount))
    remains = []
    for free in sorted(gpus.remains, reverse=True):
        remains.append(max(free - amount, 0))
        amount = max(amount - free, 0)
    return Gpus(spare, tuple(remains))
