"""The specification of each collective: which blocks a rank holds, and whose inputs they sum."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringway.plans.collective import Collective
from ringway.plans.steps import Buffer

SLICED_FREELY = (
    Collective.ALLREDUCE,
    Collective.REDUCE,
    Collective.SCAN,
    Collective.EXSCAN,
    Collective.BROADCAST,
)


@dataclass(frozen=True)
class Task:
    """One collective, as the table in `steps` describes it."""

    collective: Collective
    size: int
    blocks: int
    root: int

    @property
    def aliasing(self) -> tuple[bool, ...]:
        """The cases to prove: whether INPUT and OUTPUT are the same memory."""
        if self.collective == Collective.BROADCAST:
            return (True,)
        return (False, True) if self.collective in SLICED_FREELY else (False,)

    def held(self, rank: int, buffer: Buffer) -> Sequence[int]:
        """The blocks that a rank's buffer holds."""
        match buffer, self.collective:
            case Buffer.INPUT, Collective.ALLGATHER | Collective.GATHER:
                return (rank,)
            case Buffer.OUTPUT, Collective.REDUCE_SCATTER | Collective.SCATTER:
                return (rank,)
            case Buffer.INPUT, Collective.SCATTER if rank != self.root:
                return ()
            case Buffer.OUTPUT, Collective.REDUCE | Collective.GATHER if rank != self.root:
                return ()
            case _:
                return range(self.blocks)

    def contributors(self, rank: int, block: int) -> range:
        """The ranks whose inputs make up a block of a rank's result."""
        match self.collective:
            case Collective.SCAN:
                return range(rank + 1)
            case Collective.EXSCAN:
                return range(rank)
            case Collective.BROADCAST | Collective.SCATTER:
                return range(self.root, self.root + 1)
            case Collective.ALLGATHER | Collective.GATHER | Collective.ALLTOALL:
                return range(block, block + 1)
            case _:
                return range(self.size)
