"""Decides which cores each rank gets, and how many threads it should start. There is no I/O."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ringway.topology.cpus import Core


class Binding(NamedTuple):
    """The CPUs of a host's ranks, and the reason for that choice."""

    cpus: list[tuple[int, ...]] | None  # by rank; None leaves the ranks unbound
    threads: int  # per rank
    reason: str


def assign_cores(
    cores: Sequence[Core],
    ranks: int,
    *,
    quota: float | None = None,
    bind: bool = True,
    local_cpus: Sequence[Collection[int]] = (),
) -> Binding:
    """Give each rank the same number of whole cores, within one NUMA node where possible.

    Cores that do not divide evenly stay free: ranks that wait for each other gain nothing if only
    some of them are faster. `local_cpus` has, by rank, the CPUs to prefer: those next to its GPUs.
    `quota` is the CPU time that all ranks may use, in CPUs, and limits only the threads.
    """
    preferred = [
        tuple(core for core in sorted(cores) if not cpus.isdisjoint(core.cpus))
        for cpus in map(set, local_cpus)
    ]
    per_rank = len(cores) // ranks
    for local, rivals in Counter(filter(None, preferred)).items():
        per_rank = min(per_rank, max(1, len(local) // rivals))
    threads = max(1, per_rank if quota is None else min(per_rank, int(quota / ranks)))
    if not bind:
        return Binding(None, threads, "binding is turned off")
    if per_rank == 0:
        shared = [_cpus(local or cores) for local in preferred] if any(preferred) else None
        return Binding(shared, threads, f"there are more ranks ({ranks}) than cores ({len(cores)})")
    reason = f"each rank has {per_rank} of the {len(cores)} cores"
    if any(preferred):
        cpus = [_cpus(taken) for taken in _take_preferred(preferred, cores, per_rank)]
        return Binding(cpus, threads, f"{reason}, near its GPUs")

    free = _by_node(cores)
    # Sorted, so that adjacent ranks, which talk the most, are on the same NUMA node.
    by_rank = sorted(_take(free, per_rank) for _ in range(ranks))
    return Binding([_cpus(taken) for taken in by_rank], threads, reason)


def _take_preferred(
    preferred: Sequence[Sequence[Core]], cores: Sequence[Core], count: int
) -> list[list[Core]]:
    """Give each rank `count` cores: those that it prefers, and then any that are left.

    The ranks with the fewest preferred cores choose first.
    """
    free = set(cores)
    by_rank: list[list[Core]] = [[] for _ in preferred]
    for rank in sorted(range(len(preferred)), key=lambda rank: len(preferred[rank])):
        by_rank[rank] = [core for core in preferred[rank] if core in free][:count]
        free.difference_update(by_rank[rank])
    left = _by_node(free)
    return [taken + _take(left, count - len(taken)) for taken in by_rank]


def _by_node(cores: Collection[Core]) -> dict[int, list[Core]]:
    nodes: dict[int, list[Core]] = {}
    for core in sorted(cores):
        nodes.setdefault(core.node, []).append(core)
    return nodes


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))


def _take(free: dict[int, list[Core]], count: int) -> list[Core]:
    """Take from the node with the most free cores, which spreads ranks over all memory channels."""
    taken: list[Core] = []
    while missing := count - len(taken):
        node = max(free.values(), key=len)
        taken += node[:missing]
        del node[:missing]
    return sorted(taken)
