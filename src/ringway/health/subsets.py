"""Finds the subset of devices that forms the fastest ring.

Some k devices have a ring of bandwidth b if the links of at least b hold a cycle of length k. So
this bisects over the bandwidths that occur, with a depth-first search for such a cycle at each.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

_EXACT_UP_TO = 16
_EFFORT = 300_000  # beyond that many devices, the most links that one search may try in vain
_CLOSE_ENOUGH = 1.001  # beyond that many devices, a gain below this factor is not searched for


def best_linked(bandwidths: NDArray[np.float64], count: int, prefer: Sequence[int]) -> list[int]:
    """Pick `count` of the devices in `prefer` whose ring has the fastest slowest link.

    A link counts with its slower direction. Ties go to faster other links, as far as a greedy walk
    finds them, and then to the devices that come early in `prefer`.
    """
    best = list(range(count))
    if count > 1:
        links = bandwidths[np.ix_(prefer, prefer)]
        links = np.minimum(links, links.T)
        np.fill_diagonal(links, -1)
        fastest_first = np.argsort(-links, axis=1, kind="stable")
        levels = np.unique(links[links >= 0])
        low, high = 0, len(levels)
        margin = 1 if len(links) <= _EXACT_UP_TO else _CLOSE_ENOUGH
        while low < high and (not low or levels[high - 1] > margin * levels[low - 1]):
            middle = (low + high) // 2
            if cycle := _find_cycle(links >= levels[middle], fastest_first, count):
                slowest = links[cycle, np.roll(cycle, 1)].min()
                best, low = cycle, int(np.searchsorted(levels, slowest)) + 1
            else:
                high = middle
    return [prefer[device] for device in best]


def _find_cycle(
    linked: NDArray[np.bool_], fastest_first: NDArray[np.intp], length: int
) -> list[int] | None:
    """Return a cycle of `length` devices, or None if there is none or the effort runs out."""
    degrees = linked.sum(axis=1).tolist()
    one_pass = min(length**2, sum(degrees))  # the links that a walk without backtracking tries
    effort = np.inf if len(linked) <= _EXACT_UP_TO else _EFFORT + one_pass

    @cache
    def neighbours(device: int) -> list[int]:
        return fastest_first[device, : degrees[device]].tolist()  # type: ignore[no-any-return]

    # Once a device has been tried as the start, no cycle through it remains to be found.
    left = _k_core(linked, min(length - 1, 2))
    starts = np.flatnonzero(left).tolist()
    for start in starts[: max(len(starts) - length + 1, 0)]:
        region = _reachable(linked, start, left)
        left[start] = False
        if region.sum() < length:
            continue
        free = region.tolist()
        free[start] = False
        path, visited, choices = [start], 1 << start, [iter(neighbours(start))]
        # Pairs of visited set and last device; order is irrelevant.
        tried: set[tuple[int, int]] = set()
        while path and effort > 0:
            for device in choices[-1]:
                effort -= 1
                if not free[device] or (step := (visited | 1 << device, device)) in tried:
                    continue
                if len(path) + 1 < length:
                    tried.add(step)
                    path.append(device)
                    choices.append(iter(neighbours(device)))
                    visited, free[device] = step[0], False
                    break
                if linked[device, start]:
                    return [*path, device]
            else:
                choices.pop()
                device = path.pop()
                visited, free[device] = visited ^ 1 << device, True
        if effort <= 0:
            break
    return None


def _k_core(linked: NDArray[np.bool_], degree: int) -> NDArray[np.bool_]:
    """Return the mask of devices that keep `degree` neighbours once all with fewer are removed."""
    left, degrees = np.ones(len(linked), bool), linked.sum(axis=1)
    while (weak := left & (degrees < degree)).any():
        left &= ~weak
        degrees -= linked[weak].sum(axis=0)
    return left


def _reachable(linked: NDArray[np.bool_], start: int, left: NDArray[np.bool_]) -> NDArray[np.bool_]:
    region = np.zeros_like(left)
    front = np.arange(len(left)) == start
    while front.any():
        region |= front
        front = linked[front].any(axis=0) & left & ~region
    return region
