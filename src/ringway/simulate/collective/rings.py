"""Finds the rings that run side by side, each with an equal part of the data.

On one host there are as many as fit the NVLinks. Across hosts there is one for each NIC, which
enters every host at that NIC and goes once round it. The NICs of one GPU share a ring.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from ringway.simulate.collective.fabric import Fabric
from ringway.topology import best_ring

Ring = tuple[int, ...]
Matrix = tuple[tuple[float, ...], ...]

_MAX_GPUS = 16  # the most GPUs among which several rings are searched for
_MAX_CYCLES = 6000
_SEARCH_STEPS = 1500


def rings_of(fabric: Fabric) -> list[Ring]:
    if not fabric.gpus:  # the engine has one ring, in rank order
        return [tuple(range(len(fabric.hosts)))]
    cycles = [_host_rings(fabric, members) for members in fabric.members]
    if len(cycles) == 1:
        return cycles[0]
    rails = fabric.rails.tolist()
    owned = [sorted({rails[rank] for rank in members}) for members in fabric.members]
    common = sorted(set(owned[0]).intersection(*owned))
    count = len(common) or min(map(len, owned))
    passes = [
        _host_passes(own_cycles, common or own[:count], rails)
        for own_cycles, own in zip(cycles, owned, strict=True)
    ]
    return [tuple(rank for host in passes for rank in host[ring]) for ring in range(count)]


def _host_passes(cycles: list[Ring], entries: list[int], rails: list[int]) -> list[Ring]:
    """Return an order through one host for each entry rail.

    Where possible, each uses a cycle of its own, and ends on the rail at which it entered.
    """
    uses: Counter[int] = Counter()
    passes = []
    for rail in entries:
        *_, number, order = min(
            (uses[number], rails[cycle[at - 1]] != rail, number, cycle[at:] + cycle[:at])
            for number, cycle in enumerate(cycles)
            for at, rank in enumerate(cycle)
            if rails[rank] == rail
        )
        uses[number] += 1
        passes.append(order)
    return passes


def _host_rings(fabric: Fabric, members: list[int]) -> list[Ring]:
    def direct(a: int, b: int) -> int:
        path = fabric.nvlink(a, b)
        return path[0].count if len(path) == 1 else 0

    def rate(a: int, b: int) -> float:
        return min((link.bandwidth for link in fabric.path(a, b)), default=0.0) if a != b else 0.0

    packed = _pack(tuple(tuple(direct(a, b) for b in members) for a in members))
    rings = packed or (_widest(tuple(tuple(rate(a, b) for b in members) for a in members)),)
    return [tuple(members[at] for at in ring) for ring in rings]


@lru_cache(maxsize=64)  # a cluster's hosts are alike
def _widest(rates: Matrix) -> Ring:
    return best_ring(rates).order


@lru_cache(maxsize=64)
def _pack(links: Matrix) -> tuple[Ring, ...]:
    """Return the most rings that use no NVLink twice, given the links from each GPU to each.

    The search is depth first, tries the rings with the most free links first, and has a budget of
    steps.
    """
    size = len(links)
    cycles = list(islice(_cycles(links, (0,)), _MAX_CYCLES)) if 1 < size <= _MAX_GPUS else []
    if not cycles:
        return ()
    order = np.array(cycles)
    edges = order * size + np.roll(order, -1, axis=1)
    free = np.array(links).ravel()
    enough = min(np.sum(links, axis=axis).min() for axis in (0, 1))
    best: list[int] = []
    steps = iter(range(_SEARCH_STEPS))

    def extend(chosen: list[int], candidates: np.ndarray) -> None:
        if len(chosen) > len(best):
            best[:] = chosen
        room = free[edges[candidates]]
        fits = room.min(axis=1) > 0
        candidates = candidates[fits][np.argsort(-room[fits].sum(axis=1), kind="stable")]
        for at, cycle in enumerate(candidates.tolist()):
            if len(best) == enough or next(steps, None) is None:
                return
            free[edges[cycle]] -= 1
            extend([*chosen, cycle], candidates[at:])
            free[edges[cycle]] += 1

    extend([], np.arange(len(cycles)))
    return tuple(cycles[cycle] for cycle in sorted(best))


def _cycles(links: Matrix, path: Ring) -> Iterator[Ring]:
    if len(path) == len(links) and links[path[-1]][0]:
        yield path
    for gpu, count in enumerate(links[path[-1]]):
        if count and gpu not in path:
            yield from _cycles(links, (*path, gpu))
