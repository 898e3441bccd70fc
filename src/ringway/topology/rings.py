"""Finds the order of devices in which a ring is fastest.

Every byte of a ring collective crosses every hop, so the slowest hop sets the speed. Finding the
ring whose slowest hop is fastest is the bottleneck travelling salesman problem. Up to 16 devices,
Held and Karp's dynamic program over subsets solves it exactly. Beyond that, a greedy walk gives a
first ring, whose slow hops are then exchanged for faster ones. The search counts its steps and
reads no clock, so that all ranks of a job find the same ring.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

EXACT_UP_TO = 16

Matrix = NDArray[np.float64]
Order = NDArray[np.intp]

_UNIT = 2.0**24  # costs are whole numbers, so that equal sums compare equal
_BRANCHES = 8  # how many of a device's links one step of a search tries
_REPAIR_STEPS = 3000
_IMPROVE_STEPS = 300


@dataclass(frozen=True)
class Ring:
    """An order of devices, and its slowest hop."""

    order: tuple[int, ...]  # the last sends to the first
    bandwidth: float  # of the slowest hop: 0 if it has no path, infinite if there is no hop
    slowest: tuple[int, int] | None  # that hop's sender and receiver
    exact: bool  # whether it is certain that no ring has a faster slowest hop


def best_ring(bandwidths: ArrayLike, *, prefer: Sequence[int] | None = None) -> Ring:
    """Find the ring whose slowest hop is fastest. The result is exact up to 16 devices.

    Ties go to the fewest hops that slow, then to the least time per byte over all hops, then to the
    order in `prefer`.

    Args:
        bandwidths: A square matrix in which `[i, j]` is from device i to j, or 0 for no path.
        prefer: All devices, the most preferred first; by default 0, 1, 2 and so on. The ring starts
            with the first.

    Raises:
        ValueError: The matrix is not square or has a negative entry, or `prefer` does not name each
            device once.
    """
    speeds = _checked(bandwidths)
    count = len(speeds)
    devices = list(range(count)) if prefer is None else [int(device) for device in prefer]
    if sorted(devices) != list(range(count)):
        raise ValueError(f"prefer must name each of the {count} devices once, counting from 0")
    if count < 2:
        return Ring(tuple(devices), math.inf, None, exact=True)

    speeds = speeds[np.ix_(devices, devices)]
    if count <= EXACT_UP_TO:
        limit = -_cheapest_endings(-speeds, np.maximum)[-1, 0]
        ring = _cheapest_ring(_costs(speeds, limit))
    else:
        limit = _upper_bound(speeds)
        ring = _improve(speeds, _speed_up(speeds, _first_ring(speeds, limit), limit))
        ring = np.roll(ring, -ring.argmin())
    hops = _hops(speeds, ring)
    order = tuple(devices[index] for index in ring)
    worst = int(hops.argmin())
    slowest = order[worst], order[(worst + 1) % count]
    return Ring(order, float(hops[worst]), slowest, exact=bool(hops[worst] >= limit))


def _checked(bandwidths: ArrayLike) -> Matrix:
    speeds = np.array(bandwidths, dtype=np.float64)
    if speeds.ndim != 2 or speeds.shape[0] != speeds.shape[1]:
        raise ValueError(f"bandwidths must be a square matrix, not of shape {speeds.shape}")
    np.fill_diagonal(speeds, 0)
    if not (speeds >= 0).all():
        source, target = np.argwhere(~(speeds >= 0))[0]
        raise ValueError(
            f"the bandwidth from {source} to {target} is {speeds[source, target]}, not 0 or more"
        )
    return speeds


def _hops(matrix: Matrix, ring: Order) -> Matrix:
    return matrix[ring, np.roll(ring, -1)]


def _costs(speeds: Matrix, floor: float) -> Matrix:
    """Return each hop's time per byte.

    A hop at `floor` outweighs all faster ones together, and a slower hop is ruled out.
    """
    costs = np.where(speeds < floor, np.inf, _UNIT * len(speeds))
    faster = speeds > floor
    finite = faster & np.isfinite(speeds)
    costs[faster] = 0
    costs[finite] = np.rint(_UNIT * (speeds[finite].min(initial=np.inf) / speeds[finite]))
    return costs


def _cheapest_endings(costs: Matrix, combine: np.ufunc) -> Matrix:
    """Return the Held-Karp table.

    `[subset, i]` is the least cost of going from i through all of the subset, and then to 0. Bit k
    of a subset stands for device k + 1.
    """
    count = len(costs)
    subsets = np.arange(1 << (count - 1))
    sizes = np.bitwise_count(subsets)
    endings = np.full((len(subsets), count), np.inf)
    endings[0] = costs[:, 0]
    for size in range(1, count):
        layer = subsets[sizes == size]
        for first in range(1, count):
            bit = 1 << (first - 1)
            some = layer[layer & bit != 0]
            through = combine(costs[:, first], endings[some ^ bit, first, None])
            endings[some] = np.minimum(endings[some], through)
    return endings


def _cheapest_ring(costs: Matrix) -> Order:
    endings = _cheapest_endings(costs, np.add)
    ring, left = [0], len(endings) - 1
    while left:
        _, nearest = min(
            (costs[ring[-1], device] + endings[left ^ bit, device], device)
            for device in range(1, len(costs))
            if left & (bit := 1 << (device - 1))
        )
        ring.append(nearest)
        left ^= 1 << (nearest - 1)
    return np.array(ring)


def _upper_bound(speeds: Matrix) -> float:
    """Bound the slowest hop: each device needs two neighbours, and must reach all others."""
    second_best = np.partition(np.maximum(speeds, speeds.T), -2)[:, -2]
    return min(float(second_best.min()), _reach(speeds), _reach(speeds.T))


def _reach(speeds: Matrix) -> float:
    """Return the highest bandwidth at which device 0 reaches all others, by Prim's algorithm."""
    best_link = np.full(len(speeds), -1.0)
    outside = np.ones(len(speeds), dtype=bool)
    newest, least = 0, math.inf
    for _ in range(len(speeds) - 1):
        outside[newest] = False
        best_link = np.where(outside, np.maximum(best_link, speeds[newest]), -1)
        newest = int(best_link.argmax())
        least = min(least, float(best_link[newest]))
    return least


def _first_ring(speeds: Matrix, limit: float) -> Order:
    """Return the best of the given order and two greedy walks."""
    grades = (speeds >= limit).astype(np.float64) + (speeds > limit)
    rings = np.arange(len(speeds)), _fastest_walk(speeds), _warnsdorff_walk(grades)
    return max(rings, key=lambda ring: sorted(_hops(speeds, ring)))


def _fastest_walk(speeds: Matrix) -> Order:
    """Walk greedily, always over the fastest link to an unvisited device."""
    walk = [0]
    unvisited = np.ones(len(speeds), dtype=bool)
    while len(walk) < len(speeds):
        unvisited[walk[-1]] = False
        walk.append(int(np.where(unvisited, speeds[walk[-1]], -1).argmax()))
    return np.array(walk)


def _warnsdorff_walk(grades: Matrix) -> Order:
    """Walk to the best graded device with the fewest links left (Warnsdorff's rule).

    This strands few devices, and saves those near a NIC for leaving their host.
    """
    ways = grades.sum(axis=1)
    walk = [int(ways.argmax())]
    while len(walk) < len(grades):
        ways -= grades[:, walk[-1]]
        ways[walk[-1]] = np.inf
        walk.append(int((grades[walk[-1]] * 2 * len(grades) - ways).argmax()))
    return np.array(walk)


def _speed_up(speeds: Matrix, ring: Order, limit: float) -> Order:
    """Replace the slowest hop until none is below a target: first `limit`, then by bisection."""
    targets = np.unique(speeds[(speeds > _hops(speeds, ring).min()) & (speeds <= limit)])
    aim = len(targets) - 1
    steps = iter(range(_REPAIR_STEPS))
    while len(targets):
        target = targets[aim]
        usable = (speeds >= target).sum(axis=1)
        while (hops := _hops(speeds, ring)).min() < target:
            repaired = _close(np.roll(ring, -1 - hops.argmin()), speeds, target, usable, steps)
            if repaired is None:
                targets = targets[:aim]
                break
            ring = repaired
        targets = targets[targets > hops.min()]
        # Slow targets are met easily, so the one to find lies near the top.
        aim = len(targets) - 1 - min(len(targets) // 2, len(speeds))
    return ring


def _close(
    path: Order, speeds: Matrix, target: float, usable: NDArray[np.intp], steps: Iterator[int]
) -> Order | None:
    """Rearrange a path until its end links to its start, adding no hop below `target`.

    The search is breadth first, from each end in turn, briefly and then at length. A search that
    fails leaves the path with the end that has the most `usable` links, as the next one's goal.
    """
    longest = len(path) // 4 + 50
    for turn, length in enumerate((4, 4, longest, longest)):
        matrix = speeds.T if turn % 2 else speeds
        closes = matrix[:, path[0]] >= target
        tried = np.zeros(len(path), dtype=bool)
        waiting: deque[tuple[Order, int, int | None]] = deque([(path, 1, 1)])  # no change
        for _ in zip(range(length), steps, strict=False):
            if not waiting:
                break
            current = _exchange(*waiting.popleft())
            for cut, rest, end in _exchanges(matrix, current, target, tried):
                if closes[end]:
                    return _exchange(current, cut, rest)[:: -1 if turn % 2 else 1]
                if usable[end] > usable[path[-1]]:
                    path = _exchange(current, cut, rest)
                tried[end] = True
                waiting.append((current, cut, rest))
        path = path[::-1]
    return None


def _exchange(path: Order, cut: int, rest: int | None) -> Order:
    """Move `path[cut:rest]` to the end. Without `rest`, reverse all from `cut` on."""
    if rest is None:
        return np.concatenate([path[:cut], path[cut:][::-1]])
    return np.concatenate([path[:cut], path[rest:], path[cut:rest]])


def _exchanges(
    speeds: Matrix, path: Order, target: float, tried: NDArray[np.bool_]
) -> Iterator[tuple[int, int | None, int]]:
    """Yield the exchanges whose new hops reach `target`, each with the path's new end."""
    onward = speeds[path[-1]][path[:-1]]
    indices = np.flatnonzero(onward >= target)[::-1]
    indices = indices[np.argsort(-onward[indices], kind="stable")[:_BRANCHES]]
    slowed = speeds[path[1:], path[:-1]] < np.minimum(speeds[path[:-1], path[1:]], target)
    reversible_after = np.flatnonzero(slowed).max(initial=-1)
    for index in indices.tolist():
        if index >= reversible_after and not tried[path[index + 1]]:
            yield index + 1, None, path[index + 1]
        if index:
            fits = (speeds[path[index - 1]][path[index + 1 :]] >= target) & ~tried[path[index:-1]]
            for last in (index + np.flatnonzero(fits)[:_BRANCHES]).tolist():
                yield index, last + 1, path[last]


def _improve(speeds: Matrix, ring: Order) -> Order:
    """Reduce the number of slow hops, which joins the parts of a host that is visited twice."""
    costs = _costs(speeds, _hops(speeds, ring).min())
    settled = np.zeros(len(ring), dtype=bool)
    for _ in range(_IMPROVE_STEPS):
        hops = np.where(settled[ring], -1, _hops(costs, ring))
        if hops.max() < 0:
            break
        path = np.roll(ring, -1 - hops.argmax())
        best = min([path, *_shortcuts(costs, path)], key=lambda order: _hops(costs, order).sum())
        settled[path[-1]] = best is path
        ring = best
    return ring


def _shortcuts(costs: Matrix, path: Order) -> Iterator[Order]:
    """Yield the best exchanges that give the path's end a cheaper hop."""
    onward = costs[path[-1]][path[:-1]]
    indices = np.flatnonzero(onward < onward[0])
    if not len(indices):
        return
    hops, closing = costs[path[:-1], path[1:]], costs[path[:-1], path[0]]
    # The best exchanges also remove a costly hop.
    for index in indices[np.argsort(onward[indices] - hops[indices - 1], kind="stable")[:2]]:
        change = costs[path[index - 1]][path[index + 1 :]] + closing[index:] - hops[index:]
        yield _exchange(path, index, index + 1 + change.argmin())
    yield _exchange(path, indices[(onward[indices] - hops[indices]).argmin()] + 1, None)
