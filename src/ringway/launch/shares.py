"""A keeper's share of a job that spans nodes.

All keepers of such a job give their ranks the same RINGWAY_JOB, which must be hard to guess, since
it is the job's secret. Each starts the ranks of its `Share` with `spawn.rank_variables`, and opens
a `Noticeboard` with that share's `node`. What one noticeboard tells, the owner brings to the
`hear` of all the others, in order. That is all that the ranks need to meet.
"""

from collections.abc import Sequence
from itertools import accumulate

from ringway.control import framing, messages


class Share(framing.Message, frozen=True):
    """A run of ranks. Rank 0 is on node 0."""

    node: int
    first: int
    count: int

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.count)


def deal(counts: Sequence[int]) -> list[Share]:
    """The shares of nodes with so many ranks each."""
    return [
        Share(node, end - counts[node], counts[node]) for node, end in enumerate(accumulate(counts))
    ]


class NodeWaiting(framing.Message, frozen=True):
    """All the replacements of that node that are ready and have not joined."""

    node: int
    badges: tuple[messages.Badge, ...]


# What the noticeboards of a job tell each other.
Bulletin = (
    messages.Directions
    | messages.RankEnded
    | messages.Unfit
    | messages.Died
    | messages.Dropped
    | messages.Regrouped
    | NodeWaiting
)
