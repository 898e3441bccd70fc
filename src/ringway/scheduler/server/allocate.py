"""Chooses the CPUs and GPUs of a task's ranks, once the policy has found room for it. No I/O."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ringway.launch.queue_agent.messages import Gpu
from ringway.scheduler.database import RankAllocation
from ringway.topology.cpus import Core

WHOLE = 10_000  # the load of a CPU that is all taken


def allocate_ranks(
    cores: Sequence[Core],
    load: Mapping[int, int],
    gpus: Sequence[Gpu],
    rank_gpus: Sequence[tuple[int, ...]],
    cpus: float,
) -> tuple[RankAllocation, ...]:
    """Give each rank its `rank_gpus` and `cpus` CPUs, close to those GPUs where possible.

    `load` says how much of each CPU is already taken.
    """
    taken = defaultdict(int, load)
    ranks = []
    for indices in rank_gpus:
        local_cpus = {cpu for index in indices for cpu in gpus[index].cpus}
        chosen = _choose_cpus(cores, taken, cpus, local_cpus)
        for cpu in chosen:
            taken[cpu] += weight(cpus, len(chosen))
        ranks.append(RankAllocation(chosen, indices, tuple(gpus[index].uuid for index in indices)))
    return tuple(ranks)


def weight(cpus: float, count: int) -> int:
    """Return the load that a rank puts on each of its `count` CPUs."""
    return max(1, int(cpus * WHOLE / count))


def _choose_cpus(
    cores: Sequence[Core], load: defaultdict[int, int], cpus: float, local_cpus: Collection[int]
) -> tuple[int, ...]:
    """Choose one rank's CPUs.

    Fractions are packed together, to keep CPUs whole. If none has room, the least loaded are
    shared.
    """
    count = min(math.ceil(cpus), sum(len(core.cpus) for core in cores))
    room = WHOLE - weight(cpus, count)
    free: defaultdict[int, int] = defaultdict(int)  # by NUMA node, the CPUs that have room
    for core in cores:
        for cpu in core.cpus:
            free[core.node] += load[cpu] <= room
    ranking = []
    for index, core in enumerate(cores):
        busy = sum(load[cpu] for cpu in core.cpus)  # threads of one core slow each other
        for cpu in core.cpus:
            excess = max(0, load[cpu] - room)
            ranking.append(
                (excess, cpu not in local_cpus, -load[cpu], -free[core.node], busy, index, cpu)
            )
    return tuple(sorted(entry[-1] for entry in sorted(ranking)[:count]))


def choose_gpus(
    gpus: Sequence[Gpu],
    bandwidths: Sequence[Sequence[float]],
    busy: Collection[int],
    shared: Mapping[int, int],
    *,
    ranks: int,
    amount: float,
    shares: Sequence[int] = (),
) -> list[tuple[int, ...]]:
    """Return the indices of each rank's `amount` GPUs, in the order of their best ring.

    `shares` has the policy's label for each rank that gets a part of a GPU, and `shared` has the
    GPU of each label that is in use.
    """
    if not amount:
        return [()] * ranks
    free = [index for index, gpu in enumerate(gpus) if gpu.usable and index not in busy]
    if shares:
        new = [label for label in dict.fromkeys(shares) if label not in shared]
        fresh = _best_linked(gpus, bandwidths, free, len(new))
        gpu_of = {**shared, **dict(zip(new, fresh, strict=True))}
        return [(gpu_of[label],) for label in shares]
    each = round(amount)
    ring = _best_linked(gpus, bandwidths, free, ranks * each)
    return [tuple(ring[rank * each : (rank + 1) * each]) for rank in range(ranks)]


def _best_linked(
    gpus: Sequence[Gpu], bandwidths: Sequence[Sequence[float]], free: Sequence[int], count: int
) -> list[int]:
    """Return the `count` GPUs of `free` that make the best ring, in its order."""
    from ringway.health import State, Status, ring_order  # this loads NumPy

    devices = [Status(id=gpus[index].uuid, state=State(gpus[index].state)) for index in free]
    links = [[bandwidths[a][b] for b in free] for a in free] if bandwidths and count > 1 else None
    advice = ring_order(devices, "synchronization", bandwidths=links, count=count)
    return [free[index] for index in advice.order]
