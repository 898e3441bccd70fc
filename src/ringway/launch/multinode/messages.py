"""What a foreman and its keepers say to each other, beyond what an owner and a keeper do.

One stream carries it all, so each side reads whatever comes. Output and input wait with their
sender until the other side has said that there is room.
"""

from ringway.control.framing import Message
from ringway.launch.messages import Concern, Ending, Order, Output, Report, Standing, Stop
from ringway.launch.shares import Bulletin

BEATS = 6  # how often a keeper speaks within the silence that is allowed


class Awake(Message, frozen=True):
    """A keeper's first word."""

    free_port: int | None


class Taken(Message, frozen=True):
    """So many more bytes of the keeper's output are on their way to the owner."""

    length: int


class Input(Message, frozen=True):
    """For rank 0 to read. No data means that the input has ended."""

    data: bytes


class Fed(Message, frozen=True):
    """The last `Input` is in rank 0's pipe."""


class Claim(Message, frozen=True):
    """The keeper wants one of the job's restarts for this rank."""

    rank: int


class Grant(Message, frozen=True):
    """The answer to the oldest `Claim`: the replacement's life, or None if no restart is left."""

    life: int | None


class Refund(Message, frozen=True):
    """That replacement will not start after all."""

    life: int


# A keeper's `Stop` says that it has had that signal, and its `Ending` that a rank has just ended.
FromKeeper = (
    Awake | Output | Concern | Fed | Standing | Ending | Claim | Refund | Stop | Report | Bulletin
)
# Its `Standing` is that of all the other nodes together.
FromForeman = Order | Taken | Input | Standing | Grant | Bulletin
