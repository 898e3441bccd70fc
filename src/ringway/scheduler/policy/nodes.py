"""The policy's view of a node: its capacity, what runs on it, and what is free."""

from collections.abc import Collection

from ringway.scheduler.policy.amounts import GPUS, NO_CAPACITY, Capacity, Demand
from ringway.scheduler.policy.gpus import UNIT, Gpus
from ringway.scheduler.policy.request import Place, Start
from ringway.scheduler.policy.shapes import NodeType, ParsedRequest


class Node:
    """One machine. `lost_whole` and `lost_shared` are as in `Queue.set_node`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.type = NodeType(Demand(()), "")
        # The number of running ranks, by job, request and variant.
        self.running: dict[tuple[int, ParsedRequest, int], int] = {}
        self.shared: dict[int, int] = {}  # the used part of each shared GPU, by label
        self.lost_whole = 0
        self.lost_shared: frozenset[int] = frozenset()
        self._used: dict[str, int] = {}
        self._whole_gpus = 0
        self._exclusive_ranks = 0  # ranks of jobs that take the node whole
        self._free: Capacity | None = None

    def change(self, node_type: NodeType, lost_whole: int, lost_shared: Collection[int]) -> None:
        self.type, self.lost_whole, self.lost_shared = node_type, lost_whole, frozenset(lost_shared)
        self._free = None

    def count(self, start: Start, place: Place, parsed: ParsedRequest, sign: int) -> None:
        """Add a task's ranks on this node (`sign` 1), or remove them (-1)."""
        demand, ranks = parsed.demands[start.variant], sign * place.ranks
        key = (start.job, parsed, start.variant)
        if total := self.running.get(key, 0) + ranks:
            self.running[key] = total
        else:
            del self.running[key]
        for name, amount in demand.amounts:
            self._used[name] = self._used.get(name, 0) + amount * ranks
        for label in place.shares:
            self.shared[label] = self.shared.get(label, 0) + sign * demand.share
            if not self.shared[label]:
                del self.shared[label]
        self._whole_gpus += demand.whole * ranks
        self._exclusive_ranks += ranks * (parsed.nodes > 1)
        self._free = None

    @property
    def labels(self) -> list[int]:
        """The labels of the usable shared GPUs, in the order of `Gpus.remains` in `free`."""
        return [label for label in self.shared if label not in self.lost_shared]

    @property
    def free(self) -> Capacity:
        if self._free is None:
            self._free = NO_CAPACITY if self._exclusive_ranks else self._find_free()
        return self._free

    def _find_free(self) -> Capacity:
        capacity, used = self.type.capacity, self._used
        amounts = {name: max(total - used.get(name, 0), 0) for name, total in capacity.amounts}
        if not capacity.whole:
            return Capacity(amounts, NO_CAPACITY.gpu_sets)
        remains = tuple(UNIT - self.shared[label] for label in self.labels)
        spare = capacity.whole - max(self._whole_gpus - self.lost_whole, 0) - len(remains)
        # If more GPUs are in use than are usable, it is unknown which are lost, so none is free.
        gpus = Gpus(spare, remains) if spare >= 0 else Gpus(0)
        amounts[GPUS] = gpus.spare * UNIT + sum(gpus.remains)
        return Capacity(amounts, (gpus,))
