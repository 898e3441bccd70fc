"""An agent's share of a job that spans nodes.

All agents of such a job give their ranks the same RINGWAY_JOB, which must be hard to guess, since
it is the job's secret. Each starts the ranks of its `RankRange` with `spawn.rank_variables`, and opens
a `RankServer` with that share's `node`. What one rank server tells, the owner brings to the
`hear` of all the others, in order. That is all that the ranks need to meet.
"""

from collections.abc import Sequence
from itertools import accumulate

from ringway.control import framing, messages


class RankRange(framing.Message, tag="Share", frozen=True):
    """A run of ranks. Rank 0 is on node 0."""

    node: int
    first: int
    count: int

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.count)


def deal(counts: Sequence[int]) -> list[RankRange]:
    """The shares of nodes with so many ranks each."""
    return [
        RankRange(node, end - counts[node], counts[node])
        for node, end in enumerate(accumulate(counts))
    ]


class NodeWaiting(framing.Message, frozen=True):
    """All the replacements of that node that are ready and have not joined."""

    node: int
    process_ids: tuple[messages.ProcessId, ...]


# What the rank servers of a job tell each other.
Notification = (
    messages.RendezvousAddress
    | messages.RankEnded
    | messages.Evict
    | messages.Died
    | messages.Dropped
    | messages.GroupHealed
    | NodeWaiting
)
