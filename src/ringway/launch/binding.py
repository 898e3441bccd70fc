"""Which cores each rank gets, and how many threads it should start."""

from collections.abc import Sequence
from typing import NamedTuple

from ringway.topology.cpus import Core


class Binding(NamedTuple):
    cpus: list[tuple[int, ...]] | None  # by rank; None leaves the ranks unbound
    threads: int  # per rank
    reason: str


def share_out(
    cores: Sequence[Core], ranks: int, *, quota: float | None = None, bind: bool = True
) -> Binding:
    """Equal shares of whole cores, each within one NUMA node where that is possible.

    Cores that do not divide evenly stay free: ranks that wait for each other gain nothing if only
    some of them are faster.
    """
    share = len(cores) // ranks
    threads = max(1, share if quota is None else min(share, int(quota / ranks)))
    if not bind:
        return Binding(None, threads, "binding is turned off")
    if share == 0:
        return Binding(None, threads, f"there are more ranks ({ranks}) than cores ({len(cores)})")

    free: dict[int, list[Core]] = {}
    for core in sorted(cores):
        free.setdefault(core.node, []).append(core)
    # Sorted, so that neighbouring ranks, which talk the most, are on the same node.
    shares = sorted(_take(free, share) for _ in range(ranks))
    cpus = [tuple(sorted(cpu for core in taken for cpu in core.cpus)) for taken in shares]
    return Binding(cpus, threads, f"each rank has {share} of the {len(cores)} cores")


def _take(free: dict[int, list[Core]], count: int) -> list[Core]:
    """Take from the node with the most free cores, which spreads ranks over all memory channels."""
    taken: list[Core] = []
    while missing := count - len(taken):
        node = max(free.values(), key=len)
        taken += node[:missing]
        del node[:missing]
    return sorted(taken)
