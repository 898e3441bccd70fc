"""Routes a cache's shards, and merges symmetric shards so that they are simulated once.

On eight equal rails, every shard gets the same rate as the other seven at every instant. Colour
refinement finds all such symmetry, in any topology: shards of one pair of machines keep one colour
while they cross links of the same colours, and links while they carry shards of the same colours.
Max-min fair rates are then equal within a colour, so one link of each colour gives the same result.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import product
from typing import NamedTuple

from ringway.simulate.parts import Link as SimulatedLink
from ringway.simulate.serving.machines import Layout
from ringway.simulate.simulation import Simulation
from ringway.topology import Link, LinkKind, Route

Pair = tuple[int, int]  # a prefill machine and a decode machine

# Looking for symmetry among more routes would cost more than it saves.
MAX_ROUTES = 50_000


class Lane(NamedTuple):
    """One or more symmetric shards, simulated as a flow with the bytes of one."""

    path: tuple[SimulatedLink, ...]  # a link appears once for each shard that crosses it
    latency: float  # kept off the links, since a stream of layers pays it only once


class Lanes:
    """The lanes between each prefill machine and each decode machine."""

    def __init__(self, layout: Layout, simulation: Simulation) -> None:
        self._layout = layout
        self._simulation = simulation
        self._lanes: dict[Pair, list[Lane]] = {}
        self.shards: dict[Pair, int] = {}  # for the pairs that have been routed
        self._ends = math.lcm(*(len(machine.ends) for machine in layout.prefill + layout.decode))
        sources, targets = range(len(layout.prefill)), range(len(layout.decode))
        if len(sources) * len(targets) * self._ends <= MAX_ROUTES:
            self._merge(list(product(sources, targets)))

    def between(self, pair: Pair) -> list[Lane]:
        if pair not in self._lanes:
            self._lanes[pair] = [self._lane(each.links, each.latency) for each in self.routes(pair)]
        return self._lanes[pair]

    def routes(self, pair: Pair) -> list[Route]:
        """Return a route for each shard: between GPUs of equal index, through each NIC."""
        sources, targets = self._layout.prefill[pair[0]].ends, self._layout.decode[pair[1]].ends
        choices = [
            self._layout.topology.routes(
                sources[end * len(sources) // self._ends], targets[end * len(targets) // self._ends]
            )
            for end in range(self._ends)
        ]
        each = math.lcm(*map(len, choices))
        self.shards[pair] = self._ends * each
        return [routes[shard % len(routes)] for routes in choices for shard in range(each)]

    def _merge(self, pairs: list[Pair]) -> None:
        shards = [(pair, route) for pair in pairs for route in self.routes(pair)]
        numbers: dict[Link, int] = {}
        paths = [[numbers.setdefault(k, len(numbers)) for k in route.links] for _, route in shards]
        links = list(numbers)
        shard_colours, link_colours = _refine(
            paths,
            _colours((pair, route.latency) for pair, route in shards),
            _colours((link.bandwidth, link.kind is LinkKind.DELAY) for link in links),
        )
        kept = set({colour: link for link, colour in enumerate(link_colours)}.values())
        alike: dict[int, list[int]] = defaultdict(list)
        for shard, colour in enumerate(shard_colours):
            alike[colour].append(shard)
        for group in alike.values():
            pair, route = shards[group[0]]
            crossed = (links[link] for shard in group for link in paths[shard] if link in kept)
            self._lanes.setdefault(pair, []).append(self._lane(crossed, route.latency))

    def _lane(self, links: Iterable[Link], latency: float) -> Lane:
        return Lane(tuple(map(self._simulated, links)), latency)

    def _simulated(self, link: Link) -> SimulatedLink:
        return self._simulation.links.get(link.name) or self._simulation.add_link(
            link.name, link.bandwidth, shared=link.kind is not LinkKind.DELAY
        )


def _refine(
    paths: list[list[int]], shards: list[int], links: list[int]
) -> tuple[list[int], list[int]]:
    """Split the colours of shards and of links until none splits further."""
    users: list[list[int]] = [[] for _ in links]
    for shard, path in enumerate(paths):
        for link in path:
            users[link].append(shard)
    while True:
        links = _split(links, users, shards)
        before, shards = shards, _split(shards, paths, links)
        if shards == before:
            return shards, links


def _split(colours: list[int], neighbours: list[list[int]], theirs: list[int]) -> list[int]:
    return _colours(
        (colour, *sorted([theirs[other] for other in others]))
        for colour, others in zip(colours, neighbours, strict=True)
    )


def _colours(keys: Iterable[Hashable]) -> list[int]:
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, len(seen)) for key in keys]
