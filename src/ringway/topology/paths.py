"""Shortest paths in one part of a topology: inside a host, or in the network between hosts."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable

import rustworkx

from ringway.topology.model import Link, LinkKind

Path = tuple[Link, ...]


def _cost(link: Link) -> float:
    """Return a link's cost, such that NVLink beats any detour over PCIe.

    Costs are whole numbers, so that equal sums compare equal.
    """
    return 1.0 if link.kind is LinkKind.NVLINK else 16.0


class Paths:
    """Finds shortest paths on demand. No path passes through a device in `ends`."""

    def __init__(self, links: Iterable[Link], ends: Container[str]) -> None:
        self.leaving: dict[str, list[Link]] = defaultdict(list)
        self.entering: dict[str, list[Link]] = defaultdict(list)
        self._ends = ends
        self._backwards: rustworkx.PyDiGraph[str, float] = rustworkx.PyDiGraph()
        self._nodes: dict[str, int] = {}
        self._distances: dict[str, dict[str, float]] = {}
        self._choices: dict[tuple[str, str], list[Link]] = {}
        for link in links:
            self.leaving[link.source].append(link)
            self.entering[link.target].append(link)
            source, target = self._node(link.source), self._node(link.target)
            if link.source not in ends:  # an end can only start a path, which `_next` handles
                self._backwards.add_edge(target, source, _cost(link))

    def find(self, source: str, target: str, pick: int = 0) -> Path | None:
        """Return a shortest path, or None. Successive values of `pick` rotate among equal paths."""
        path = []
        while source != target:
            choices = self._next(source, target)
            if not choices:
                return None
            pick, index = divmod(pick, len(choices))
            path.append(choices[index])
            source = choices[index].target
        return tuple(path)

    def _next(self, source: str, target: str) -> list[Link]:
        """Return the links with which a shortest path can start."""
        if (choices := self._choices.get((source, target))) is None:
            distances = self._distances_to(target)
            links = [link for link in self.leaving[source] if link.target in distances]
            costs = [_cost(link) + distances[link.target] for link in links]
            least = min(costs, default=math.inf)
            choices = [link for link, cost in zip(links, costs, strict=True) if cost == least]
            self._choices[source, target] = choices
        return choices

    def _distances_to(self, target: str) -> dict[str, float]:
        if target not in self._distances:
            graph = self._backwards
            found = rustworkx.digraph_dijkstra_shortest_path_lengths(
                graph, self._node(target), float
            )
            self._distances[target] = {graph[node]: cost for node, cost in found.items()}
            self._distances[target][target] = 0.0
        return self._distances[target]

    def _node(self, name: str) -> int:
        if name not in self._nodes:
            self._nodes[name] = self._backwards.add_node(name)
        return self._nodes[name]
