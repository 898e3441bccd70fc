"""From a plan's counts to the places of single tasks."""

from collections import deque
from collections.abc import Iterator

from ringway.scheduler.policy.gpus import lay
from ringway.scheduler.policy.request import Place
from ringway.scheduler.policy.rule import Load, Plan, Run
from ringway.scheduler.policy.shapes import Form, Mode
from ringway.scheduler.policy.workers import Worker

Pieces = list[tuple[Worker, int]]


def tasks(plan: Plan) -> Iterator[tuple[Run, int, Pieces]]:
    """Each task that starts, with its variant; the most urgent first."""
    pools: dict[tuple[Run, int, str], Pieces] = {}
    for worker, load in plan.starts.items():
        for (run, variant), count in load.items():
            pools.setdefault((run, variant, worker.kind.group), []).append((worker, count))
    for (run, variant, _), pool in sorted(pools.items(), key=lambda item: -item[0][0].urgency):
        pieces: Pieces = []
        wanted = run.shape.width
        for worker, count in pool:
            while count:
                pieces.append((worker, taken := min(count, wanted)))
                count, wanted = count - taken, wanted - taken
                if not wanted:
                    yield run, variant, pieces
                    pieces, wanted = [], run.shape.width


class Labels:
    """The cards of a plan's shares. Made before any of the plan starts."""

    def __init__(self, plan: Plan, fresh: Iterator[int]) -> None:
        self._labels: dict[tuple[Worker, int], deque[int]] = {}
        for worker, load in plan.starts.items():
            self._lay(worker, load, fresh)

    def places(self, form: Form, variant: int, pieces: Pieces) -> tuple[Place, ...]:
        shape, places = form.shape, []
        share = shape.variants[variant].share
        for index, (worker, count) in enumerate(pieces):
            if shape.mode is Mode.SPANNING:
                ranks = count
            else:
                ranks = form.ranks // shape.width + (index < form.ranks % shape.width)
            shares = [self._labels[worker, share].popleft() for _ in range(ranks)] if share else ()
            places.append(Place(worker.name, ranks, tuple(shares)))
        return tuple(places)

    def _lay(self, worker: Worker, load: Load, fresh: Iterator[int]) -> None:
        (cards,) = worker.free.cards
        for (run, variant), count in load.items():
            need = run.shape.variants[variant]
            cards = cards.minus(need.cards * count, need.share, need.shares * count)
        if cards.promised:
            labels, chosen = dict(enumerate(worker.labels)), lay(cards)
            assert chosen is not None, "the plan was checked"
            sizes = (size for size, count in cards.promised for _ in range(count))
            for size, card in zip(sizes, chosen, strict=True):
                if card not in labels:
                    labels[card] = next(fresh)
                self._labels.setdefault((worker, size), deque()).append(labels[card])
