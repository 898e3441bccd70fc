"""Starts jobs in plain priority order, for when more shapes wait than a round can consider."""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping

from ringway.scheduler.policy.nodes import Node
from ringway.scheduler.policy.rule import Plan, Tier
from ringway.scheduler.policy.shapes import Mode, NodeType, Shape
from ringway.scheduler.policy.waitlist import Waitlist

_TRIES = 150_000  # the most tries of a task on a node, in one round


def in_strict_order(
    waitlists: Mapping[Shape, Waitlist],
    types: Mapping[NodeType, list[Node]],
    holds: Mapping[Node, Shape],
) -> Iterator[Plan]:
    """Yield plans of one task each. The caller applies each before it takes the next.

    These fill no gaps and make no holds. A task that does not start closes all the nodes that are
    capable of it, so the plans obey the rule.
    """
    heads = [(*waitlist.head, shape) for shape, waitlist in waitlists.items() if shape.capable]
    heapq.heapify(heads)
    queues = {key: deque(n for n in alike if n not in holds) for key, alike in types.items()}
    held, tries = set(holds.values()), 0
    while heads and queues and tries < _TRIES:
        shape = heapq.heappop(heads)[-1]
        simple = shape.mode is Mode.SINGLE and shape not in held
        for node, variant in _candidates(shape, queues) if simple else ():
            tries += 1
            if node.free.fit(shape.variants[variant], 1):
                yield Plan({node: {(Tier(shape, 0, 1, 0), variant): 1}})
                if shape in waitlists:
                    heapq.heappush(heads, (*waitlists[shape].head, shape))
                break
        else:
            for node_type in shape.capable:
                queues.pop(node_type, None)


def _candidates(shape: Shape, queues: dict[NodeType, deque[Node]]) -> Iterator[tuple[Node, int]]:
    """Yield nodes and variants to try.

    The first is the node that took the last task, since those before it are likely full.
    """
    for queue in (queues[node_type] for node_type in shape.capable if node_type in queues):
        for _ in range(len(queue)):
            yield from ((queue[0], variant) for variant in range(len(shape.variants)))
            queue.rotate(-1)
