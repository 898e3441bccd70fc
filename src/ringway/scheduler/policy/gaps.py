"""The gap: what a shape could not use even with a whole worker to itself."""

import math
from functools import lru_cache

from ringway.scheduler.policy.amounts import GPUS, NO_ROOM, Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT, Gpus
from ringway.scheduler.policy.shapes import Mode, Shape
from ringway.scheduler.policy.workers import Worker

_STEPS = 20_000  # mixes of variants tried for one resource


def gap(worker: Worker, shape: Shape) -> Capacity:
    """The gap, less the running jobs of other shapes."""
    if shape.mode is not Mode.SINGLE:
        return NO_ROOM
    empty = empty_gap(shape.variants, worker.kind.capacity)
    amounts, whole = empty.amounts.copy(), 0
    for (_, form, variant), ranks in worker.running.items():
        if form.shape is not shape:
            whole += form.needs[variant].cards * ranks
            for name, amount in form.needs[variant].amounts:
                amounts[name] = max(amounts.get(name, 0) - amount * ranks, 0)
    cards = empty.cards[0]
    if not amounts.get(GPUS):
        cards = Gpus(0)
    elif any(need.shares for need in shape.variants):
        cards = _shaved(cards, empty.amounts[GPUS] - amounts[GPUS])
    else:
        # The shape wants whole cards, so any share denies it all of one.
        remains = tuple(UNIT - worker.shared[label] for label in worker.labels)
        spare = cards.spare - whole - len(remains)
        cards = Gpus(spare, remains) if spare >= 0 else Gpus(0)
    return Capacity(amounts, (cards,))


@lru_cache(maxsize=4096)
def empty_gap(variants: tuple[Demand, ...], capacity: Demand) -> Capacity:
    room = Capacity.of(capacity)
    amounts = {name: total - _most_used(room, variants, name) for name, total in capacity.amounts}
    if not any(need.shares for need in variants):
        return Capacity(amounts, (Gpus(amounts.get(GPUS, 0) // UNIT),))
    spare, remains = capacity.cards, []
    for need in variants:
        count = room.fit(need)
        spare -= need.cards * count
        if need.shares:
            each = UNIT // need.share
            full, rest = divmod(need.shares * count, each)
            spare -= full + (rest > 0)
            remains += [UNIT % need.share] * full + [UNIT - rest * need.share] * (rest > 0)
    # Where the slivers lie depends on the mix, so several variants leave only untouched cards.
    return Capacity(amounts, (Gpus(max(spare, 0), tuple(remains) if len(variants) == 1 else ()),))


def _most_used(room: Capacity, variants: tuple[Demand, ...], name: str) -> int:
    """By any mix. If there are too many to try, a bound from above, which narrows the gap."""
    users = sorted((n for n in variants if name in dict(n.amounts) and room.fit(n)), key=room.fit)
    if not users:
        return 0
    sizes, total = [dict(need.amounts)[name] for need in users], room.amounts[name]
    apart = sum(room.fit(need) * size for need, size in zip(users, sizes, strict=True))
    bound = min(total - total % math.gcd(*sizes), apart)
    best, steps, stack = 0, 0, [(0, room)]
    while stack and best < bound:
        index, left = stack.pop()
        count = left.fit(users[index])
        best = max(best, total - left.amounts[name] + count * sizes[index])
        if index + 1 < len(users):
            if (steps := steps + count + 1) > _STEPS:
                return bound
            stack += [(index + 1, left.minus(users[index], n)) for n in range(count + 1)]
    return best


def _shaved(cards: Gpus, amount: int) -> Gpus:
    """With `amount` taken off the emptiest cards."""
    whole = min(cards.spare, amount // UNIT)
    spare, amount = cards.spare - whole, amount - whole * UNIT
    if spare and amount:
        return Gpus(spare - 1, (*cards.remains, UNIT - amount))
    remains = []
    for free in sorted(cards.remains, reverse=True):
        remains.append(max(free - amount, 0))
        amount = max(amount - free, 0)
    return Gpus(spare, tuple(remains))
