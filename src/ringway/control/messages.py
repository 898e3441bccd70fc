"""The messages between a rank and the agent on its node."""

from ringway.control.framing import Message

Who = tuple[int, int]  # a process of a job: its rank and its life, as in `Badge`


class RankEnded(Message, frozen=True):
    """From the keeper to every connected rank. `how` completes "rank 3 ..."."""

    rank: int
    how: str
    blamed: tuple[int, ...] = ()  # by it, if it only ended because they had failed


class Blame(Message, frozen=True):
    """From a rank to the keeper: if `rank` now fails, the first cause lies with `culprits`."""

    rank: int
    culprits: tuple[int, ...]
    lives: tuple[Who, ...] = ()  # of the replacements among all these


class Badge(Message, frozen=True, array_like=True):
    """One process of a job."""

    rank: int  # in the first world
    life: int  # 0, or for a replacement, which of the job's restarts it is
    peer: int  # its number in the engine, which no other process ever has
    port: int = 0  # where a replacement accepts rails


# From a rank to its keeper:


class GaveUp(Message, frozen=True):
    """An uncaught exception is ending this rank, so it no longer handles the failure it blamed."""

    rank: int
    life: int


class Subscribe(Message, frozen=True):
    """Send `Waiting`, `Unfit` and `Died` on this connection, those that hold now first."""

    rank: int
    life: int


class Kit(Message, frozen=True):
    """Keep this for replacements, and the shared memory that comes with it.

    It is also the answer to `WantKit`, once there is one.
    """

    terms: bytes


class WantKit(Message, frozen=True):
    pass


class Directions(Message, frozen=True):
    """From rank 0 of a job that spans nodes: the way to it. Also the answer to `WantDirections`."""

    body: bytes


class WantDirections(Message, frozen=True):
    pass


class Ready(Message, frozen=True):
    """This replacement waits for the survivors to heal."""

    badge: Badge


class Joined(Message, frozen=True):
    """This replacement is now a member."""

    badge: Badge


class Dropped(Message, frozen=True):
    """The job has fenced that process, or has healed without it. It may still be running."""

    rank: int
    life: int
    reason: str  # completes "rank 3 ..."


class LostTouch(Message, frozen=True):
    """The subscriber has given up on that process with no proof of its end.

    It says so before it casts any ballot without that process.
    """

    rank: int
    life: int


class Regrouped(Message, frozen=True):
    """This rank has healed a group, and so is past the failures that it has blamed."""

    rank: int
    newcomers: tuple[Who, ...]


# From a keeper to its subscribers:


class Waiting(Message, frozen=True):
    """All the replacements that are ready and have not joined."""

    badges: tuple[Badge, ...]


class Unfit(Message, frozen=True):
    """That process must leave the job, since its GPU has failed."""

    rank: int
    life: int
    reason: str


class Died(Message, frozen=True):
    """That process has ended, or its node has been given up. `how` completes "rank 3 ..."."""

    rank: int
    life: int
    how: str
    witnessed: bool = False  # by its own keeper; otherwise it may still be running
    estranged: tuple[Who, ...] = ()  # all of whom it had said `LostTouch`
