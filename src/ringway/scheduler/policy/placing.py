"""Turns a plan, which only counts pieces, into the places of single tasks."""

from collections import deque
from collections.abc import Iterator

from ringway.scheduler.policy.gpus import pack
from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.request import Place
from ringway.scheduler.policy.rule import Load, Plan, Tier
from ringway.scheduler.policy.shapes import Mode, ParsedRequest

Pieces = list[tuple[Node, int]]


def tasks(plan: Plan) -> Iterator[tuple[Tier, int, Pieces]]:
    """Yield the tier, variant and pieces of each task that starts, the most urgent first."""
    pools: dict[tuple[Tier, int, str], Pieces] = {}
    for node, load in plan.starts.items():
        for (tier, variant), count in load.items():
            pools.setdefault((tier, variant, node.type.group), []).append((node, count))
    for (tier, variant, _), pool in sorted(pools.items(), key=lambda item: -item[0][0].urgency):
        pieces: Pieces = []
        wanted = tier.shape.width
        for node, count in pool:
            while count:
                pieces.append((node, taken := min(count, wanted)))
                count, wanted = count - taken, wanted - taken
                if not wanted:
                    yield tier, variant, pieces
                    pieces, wanted = [], tier.shape.width


class Labels:
    """Assigns a plan's GPU shares to GPU labels. Create it before any task of the plan starts."""

    def __init__(self, plan: Plan, fresh: Iterator[int]) -> None:
        self._labels: dict[tuple[Node, int], deque[int]] = {}
        for node, load in plan.starts.items():
            self._pack(node, load, fresh)

    def places(self, parsed: ParsedRequest, variant: int, pieces: Pieces) -> tuple[Place, ...]:
        shape, places = parsed.shape, []
        share = shape.variants[variant].share
        for index, (node, count) in enumerate(pieces):
            if shape.mode is Mode.SPANNING:
                ranks = count
            else:
                ranks = parsed.ranks // shape.width + (index < parsed.ranks % shape.width)
            shares = [self._labels[node, share].popleft() for _ in range(ranks)] if share else ()
            places.append(Place(node.name, ranks, tuple(shares)))
        return tuple(places)

    def _pack(self, node: Node, load: Load, fresh: Iterator[int]) -> None:
        (gpus,) = node.free.gpu_sets
        for (tier, variant), count in load.items():
            demand = tier.shape.variants[variant]
            gpus = gpus.minus(demand.whole * count, demand.share, demand.shares * count)
        if gpus.pending:
            labels, chosen = dict(enumerate(node.labels)), pack(gpus)
            assert chosen is not None, "the plan was checked"
            sizes = (size for size, count in gpus.pending for _ in range(count))
            for size, gpu in zip(sizes, chosen, strict=True):
                if gpu not in labels:
                    labels[gpu] = next(fresh)
                self._labels.setdefault((node, size), deque()).append(labels[gpu])
