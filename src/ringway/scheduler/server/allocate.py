"""Which cores and cards a task gets. Pure: the policy has decided that there is room."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ringway.launch.queue_agent.messages import Gpu
from ringway.scheduler.database import RankAllocation
from ringway.topology.cpus import Core

WHOLE = 10_000  # the load of a CPU that is all taken


def choose_seats(
    cores: Sequence[Core],
    load: Mapping[int, int],
    cards: Sequence[Gpu],
    hands: Sequence[tuple[int, ...]],
    cpus: float,
) -> tuple[RankAllocation, ...]:
    """A seat for each rank, with its hand of cards and `cpus` CPUs, near those where possible."""
    taken = Counter(load)
    seats = []
    for hand in hands:
        near = {cpu for place in hand for cpu in cards[place].cpus}
        chosen = _choose_cpus(cores, taken, cpus, near)
        for cpu in chosen:
            taken[cpu] += weight(cpus, len(chosen))
        seats.append(RankAllocation(chosen, hand, tuple(cards[place].uuid for place in hand)))
    return tuple(seats)


def weight(cpus: float, count: int) -> int:
    """The load that a rank puts on each of its `count` CPUs."""
    return max(1, int(cpus * WHOLE / count))


def _choose_cpus(
    cores: Sequence[Core], load: Counter[int], cpus: float, near: Collection[int]
) -> tuple[int, ...]:
    """Fractions are packed, to keep CPUs whole. If none has room, the least loaded are shared."""
    count = min(math.ceil(cpus), sum(len(core.cpus) for core in cores))
    room = WHOLE - weight(cpus, count)
    free = Counter(core.node for core in cores for cpu in core.cpus if load[cpu] <= room)
    ranking = []
    for place, core in enumerate(cores):
        busy = sum(load[cpu] for cpu in core.cpus)  # threads of one core slow each other
        for cpu in core.cpus:
            excess = max(0, load[cpu] - room)
            ranking.append(
                (excess, cpu not in near, -load[cpu], -free[core.node], busy, place, cpu)
            )
    return tuple(sorted(entry[-1] for entry in sorted(ranking)[:count]))


def deal_cards(
    cards: Sequence[Gpu],
    bandwidths: Sequence[Sequence[float]],
    busy: Collection[int],
    shared: Mapping[int, int],
    *,
    ranks: int,
    gpus: float,
    shares: Sequence[int] = (),
) -> list[tuple[int, ...]]:
    """Each rank's cards, in the order of their best ring.

    `shares` has the policy's label for each rank that gets a part of a card, and `shared` the card
    of each label that is in use.
    """
    if not gpus:
        return [()] * ranks
    free = [place for place, card in enumerate(cards) if card.usable and place not in busy]
    if shares:
        new = [label for label in dict.fromkeys(shares) if label not in shared]
        fresh = _best_linked(cards, bandwidths, free, len(new))
        card_of = {**shared, **dict(zip(new, fresh, strict=True))}
        return [(card_of[label],) for label in shares]
    each = round(gpus)
    ring = _best_linked(cards, bandwidths, free, ranks * each)
    return [tuple(ring[rank * each : (rank + 1) * each]) for rank in range(ranks)]


def _best_linked(
    cards: Sequence[Gpu], bandwidths: Sequence[Sequence[float]], free: Sequence[int], count: int
) -> list[int]:
    from ringway.health import State, Status, ring_order  # with NumPy, which only GPUs need

    devices = [Status(id=cards[place].uuid, state=State(cards[place].state)) for place in free]
    links = [[bandwidths[a][b] for b in free] for a in free] if bandwidths and count > 1 else None
    advice = ring_order(devices, "synchronization", bandwidths=links, count=count)
    return [free[place] for place in advice.order]
