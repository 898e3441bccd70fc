"""Chooses devices for a ring, and orders them by a strategy."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringway.health.advice import describe, power_fraction
from ringway.health.status import State, Status
from ringway.health.strategy import Strategy as Strategy
from ringway.health.subsets import best_linked
from ringway.topology.rings import best_ring


@dataclass(frozen=True)
class RingAdvice:
    """A recommended ring, and why."""

    order: tuple[int, ...]  # indices into the devices; the last sends to the first
    bandwidth: float | None  # of the slowest hop, if links were given and there is a hop
    reason: str


def ring_order(
    devices: Sequence[Status],
    strategy: str = Strategy.BALANCED,
    *,
    bandwidths: ArrayLike | None = None,
    count: int | None = None,
) -> RingAdvice:
    """Order devices as a ring.

    Args:
        devices: The candidates, as statuses from a `Monitor`.
        strategy: The name of a `Strategy`.
        bandwidths: A square matrix in which `[i][j]` is the bandwidth from device i to device j.
        count: How many of the usable devices to pick. By default all devices are in the ring,
            except that "availability" leaves out the unusable ones.

    Raises:
        ValueError: The strategy is unknown, `bandwidths` has the wrong shape or a negative entry,
            or `count` is negative or more than there are usable devices.
    """
    strategy = Strategy(strategy)
    links = None if bandwidths is None else _checked(bandwidths, len(devices))
    order = by_merit(devices, strategy)
    notes = [_RULES[strategy][1]]
    if all(_RULES[strategy][0](device) is None for device in devices):
        notes.append("no device tells that, so the order is as given")
    if count is not None or strategy is Strategy.AVAILABILITY:
        notes += [f"left out, {describe(device)}" for device in devices if not device.usable]
        order = [index for index in order if devices[index].usable]
    if count is not None and _is_fewer(count, len(order), devices):
        if strategy is Strategy.SYNCHRONIZATION and links is not None and count:
            picked = set(best_linked(links, count, order))
            order = [index for index in order if index in picked]
        order = order[:count]

    if strategy.follows_links and links is None:
        notes.append("the links are not known")
    if links is None or len(order) < 2:
        return RingAdvice(tuple(order), None, "; ".join(notes))
    if strategy.follows_links:
        order = [order[index] for index in best_ring(links[np.ix_(order, order)]).order]
    return RingAdvice(tuple(order), float(links[order, np.roll(order, -1)].min()), "; ".join(notes))


def by_merit(devices: Sequence[Status], strategy: Strategy) -> list[int]:
    """Return the devices' indices, best first, ignoring links. An unknown reading comes last."""
    costs = [_RULES[strategy][0](device) for device in devices]
    return sorted(range(len(devices)), key=lambda index: (costs[index] is None, costs[index] or 0))


def score(device: Status) -> float:
    """Return the mean of coolness, free memory, spare power and health, each from 0 to 1."""
    readings, power = device.readings, power_fraction(device)
    free, total = readings.memory_free, readings.memory_total
    parts = (
        None if readings.temperature is None else 1 - readings.temperature / 100,
        free / total if free is not None and total else None,
        None if power is None else 1 - power,
        1 - device.state.severity / State.FAILED.severity,
    )
    return fmean(0.5 if part is None else min(max(part, 0), 1) for part in parts)


def _lack_of_memory(device: Status) -> int | None:
    free = device.readings.memory_free
    return None if free is None else -free


# Each strategy's cost of a device, where lower is better, and its rule in words.
_RULES: dict[Strategy, tuple[Callable[[Status], float | None], str]] = {
    Strategy.THERMAL: (lambda device: device.readings.temperature, "the coolest first"),
    Strategy.LOAD: (lambda device: device.readings.utilization, "the least busy first"),
    Strategy.POWER: (lambda device: device.readings.power, "the lowest power draw first"),
    Strategy.MEMORY: (_lack_of_memory, "the most free memory first"),
    Strategy.AVAILABILITY: (lambda device: 0, "the usable devices, in the order given"),
    Strategy.SCHEDULING: (lambda device: device.state.severity, "the healthiest first"),
    Strategy.SYNCHRONIZATION: (
        lambda device: device.state.severity,
        "the ring whose slowest link is fastest",
    ),
    Strategy.BALANCED: (
        lambda device: -score(device),
        "the best by heat, memory, power and health, in their fastest ring",
    ),
}


def _is_fewer(count: int, usable: int, devices: Sequence[Status]) -> bool:
    """Return whether `count` is below the number of usable devices. Raise if it is invalid."""
    if operator.index(count) < 0:
        raise ValueError(f"count={count} is not valid; it takes a number of 0 or more")
    if count > usable:
        others = [describe(device) for device in devices if not device.usable]
        shortage = f"count={count}, but the usable devices number {usable} of {len(devices)}"
        raise ValueError("; ".join([shortage, *others]))
    return count < usable


def _checked(bandwidths: ArrayLike, count: int) -> NDArray[np.float64]:
    links = np.array(bandwidths, np.float64)
    if count == links.size == 0:
        return np.zeros((0, 0))
    if links.shape != (count, count):
        raise ValueError(f"bandwidths has the shape {links.shape}, but there are {count} devices")
    np.fill_diagonal(links, 0)
    if not (links >= 0).all():
        raise ValueError("bandwidths must be numbers of 0 or more")
    return links
