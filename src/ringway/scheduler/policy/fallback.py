"""For more shapes than a round can weigh: plain priority order, with no gaps and no holds."""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping

from ringway.scheduler.policy.rule import Plan, Run
from ringway.scheduler.policy.shapes import Mode, NodeType, Shape
from ringway.scheduler.policy.waitlist import Waitlist
from ringway.scheduler.policy.workers import Worker

_TRIES = 150_000  # of a task on a worker


def in_strict_order(
    lines: Mapping[Shape, Waitlist],
    kinds: Mapping[NodeType, list[Worker]],
    holds: Mapping[Worker, Shape],
) -> Iterator[Plan]:
    """Plans of one task each, to be started one by one.

    A task that does not start closes all the workers that are capable of it, so this is legal.
    """
    heads = [(*line.head, shape) for shape, line in lines.items() if shape.capable]
    heapq.heapify(heads)
    rings = {kind: deque(w for w in alike if w not in holds) for kind, alike in kinds.items()}
    held, tries = set(holds.values()), 0
    while heads and rings and tries < _TRIES:
        shape = heapq.heappop(heads)[-1]
        simple = shape.mode is Mode.SINGLE and shape not in held
        for worker, variant in _offers(shape, rings) if simple else ():
            tries += 1
            if worker.free.fit(shape.variants[variant], 1):
                yield Plan({worker: {(Run(shape, 0, 1, 0), variant): 1}})
                if shape in lines:
                    heapq.heappush(heads, (*lines[shape].head, shape))
                break
        else:
            for kind in shape.capable:
                rings.pop(kind, None)


def _offers(shape: Shape, rings: dict[NodeType, deque[Worker]]) -> Iterator[tuple[Worker, int]]:
    """From the worker that took the last task on, since those before it are likely full."""
    for ring in (rings[kind] for kind in shape.capable if kind in rings):
        for _ in range(len(ring)):
            yield from ((ring[0], variant) for variant in range(len(shape.variants)))
            ring.rotate(-1)
