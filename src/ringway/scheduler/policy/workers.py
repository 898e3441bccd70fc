"""A worker, and what runs on it."""

from collections.abc import Collection

from ringway.scheduler.policy.amounts import GPUS, NO_ROOM, Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT, Gpus
from ringway.scheduler.policy.request import Place, Start
from ringway.scheduler.policy.shapes import Form, NodeType


class Worker:
    def __init__(self, name: str) -> None:
        self.name = name
        self.kind = NodeType(Demand(()), "")
        self.running: dict[tuple[int, Form, int], int] = {}  # ranks, by job, form and variant
        self.shared: dict[int, int] = {}  # what is used of each shared card, by label
        self.lost_whole = 0
        self.lost_shared: frozenset[int] = frozenset()
        self._used: dict[str, int] = {}
        self._cards = 0  # taken whole
        self._owned = 0  # ranks of jobs that take the worker whole
        self._free: Capacity | None = None

    def change(self, kind: NodeType, lost_whole: int, lost_shared: Collection[int]) -> None:
        self.kind, self.lost_whole, self.lost_shared = kind, lost_whole, frozenset(lost_shared)
        self._free = None

    def count(self, start: Start, place: Place, form: Form, sign: int) -> None:
        """Ranks come (1) or go (-1)."""
        need, ranks = form.needs[start.variant], sign * place.ranks
        key = (start.job, form, start.variant)
        if total := self.running.get(key, 0) + ranks:
            self.running[key] = total
        else:
            del self.running[key]
        for name, amount in need.amounts:
            self._used[name] = self._used.get(name, 0) + amount * ranks
        for label in place.shares:
            self.shared[label] = self.shared.get(label, 0) + sign * need.share
            if not self.shared[label]:
                del self.shared[label]
        self._cards += need.cards * ranks
        self._owned += ranks * (form.nodes > 1)
        self._free = None

    @property
    def labels(self) -> list[int]:
        """Of the shared cards that are usable, in the order of their remains in `free`."""
        return [label for label in self.shared if label not in self.lost_shared]

    @property
    def free(self) -> Capacity:
        if self._free is None:
            self._free = NO_ROOM if self._owned else self._find_free()
        return self._free

    def _find_free(self) -> Capacity:
        capacity, used = self.kind.capacity, self._used
        amounts = {name: max(total - used.get(name, 0), 0) for name, total in capacity.amounts}
        if not capacity.cards:
            return Capacity(amounts, NO_ROOM.cards)
        remains = tuple(UNIT - self.shared[label] for label in self.labels)
        spare = capacity.cards - max(self._cards - self.lost_whole, 0) - len(remains)
        # More cards in use than are usable, and nobody said which: trust none of them.
        cards = Gpus(spare, remains) if spare >= 0 else Gpus(0)
        amounts[GPUS] = cards.spare * UNIT + sum(cards.remains)
        return Capacity(amounts, (cards,))
