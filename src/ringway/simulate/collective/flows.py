"""Simulates a schedule's traffic as flows.

Segments are pipelined through all the rounds, so all the frames between two ranks are one flow,
and all flows run at once. Times then grow in proportion to the size, and one run serves all sizes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ringway.simulate.collective.fabric import Fabric, Path
from ringway.simulate.collective.schedule import Floats, Ranks, Traffic
from ringway.simulate.simulation import Simulation
from ringway.topology import LinkKind
from ringway.units import GiB

MAX_PAIRS = 30_000  # beyond this, pairs share flows


class Outcome(NamedTuple):
    """The flows and when they finish, in seconds per byte of the collective's size."""

    paths: list[Path]
    shares: Floats
    finishes: Floats
    bottleneck: str  # the link that is busy for longest


def simulate(fabric: Fabric, traffic: Traffic) -> Outcome:
    # Flows that each get a delay link's whole rate cannot be joined.
    joinable = all(link.kind is not LinkKind.DELAY for link in fabric.topology.links)
    many = len(traffic.shares) > MAX_PAIRS and len(fabric.members) > 1
    flows = list(_legs(fabric, traffic) if many and joinable else _end_to_end(fabric, traffic))
    paths, shares = [path for path, _ in flows], np.array([share for _, share in flows])

    # Links are keyed by identity, because a link is on many paths, and is slow to hash and to name.
    links = {id(link): link for path in paths for link in path}
    name_of = {key: link.name for key, link in links.items()}
    names = [[name_of[id(link)] for link in path] for path in paths]
    rates = {name_of[key]: fabric.rate(link) for key, link in links.items()}
    shared = {name_of[key] for key, link in links.items() if link.kind is not LinkKind.DELAY}
    simulation = Simulation()
    for name, rate in rates.items():
        simulation.add_link(name, rate, shared=name in shared)
    simulation.add_flows(shares * GiB, names)
    simulation.run()
    finishes, carried = simulation.finishes() / GiB, simulation.carried()

    last = int(finishes.argmax())
    busy = {name: shares[last] / rates[name] for name in names[last]}
    busy |= {name: carried[name] / GiB / rate for name, rate in rates.items() if name in shared}
    longest = max(busy.values()) * (1 - 1e-9)
    bottleneck = next(name for name in rates if busy.get(name, 0.0) >= longest)
    return Outcome(paths, shares, finishes, bottleneck)


def _end_to_end(fabric: Fabric, traffic: Traffic) -> Iterator[tuple[Path, float]]:
    """Yield a flow for each path of each pair."""
    for source, target, share in _summed(*traffic):
        yield from _divided(fabric.paths(source, target), share)


def _legs(fabric: Fabric, traffic: Traffic) -> Iterator[tuple[Path, float]]:
    """Yield fewer flows than `_end_to_end`, which load every link just as much.

    A path between hosts has three legs: to the relay, up to the first switch, and on to the target.
    All pairs that have a leg in common share its flow.
    """
    hosts = np.array(fabric.hosts)
    remote = hosts[traffic.sources] != hosts[traffic.targets]
    sources, targets, shares = (column[remote] for column in traffic)
    relays = fabric.relays[sources, fabric.rails[targets]]
    ends = traffic.targets.copy()
    ends[remote] = relays
    inside = traffic.sources != ends
    yield from _end_to_end(
        fabric, Traffic(traffic.sources[inside], ends[inside], traffic.shares[inside])
    )

    for relay, share in enumerate(np.bincount(relays, shares).tolist()):
        if share:
            yield from _divided(fabric.exits[relay].paths, share)
    keys = fabric.entrances[relays] * len(hosts) + targets
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    onward = relays[firsts].tolist(), targets[firsts].tolist(), np.bincount(which, shares).tolist()
    for relay, target, share in zip(*onward, strict=True):
        routes = fabric.routes(relay, target)
        yield from _divided([route[len(fabric.to_switch(route)) :] for route in routes], share)


def _divided(paths: Sequence[Path], share: float) -> Iterator[tuple[Path, float]]:
    return ((path, share / len(paths)) for path in paths)


def _summed(sources: Ranks, targets: Ranks, shares: Floats) -> Iterator[tuple[int, int, float]]:
    """Yield each pair once with its total, since several rings may use it."""
    width = int(targets.max(initial=0)) + 1
    pairs, which = np.unique(sources * width + targets, return_inverse=True)
    totals = np.bincount(which, shares)
    return zip((pairs // width).tolist(), (pairs % width).tolist(), totals.tolist(), strict=True)
