"""The messages between a rank and the agent on its node."""

from ringway.control.framing import Message

Who = tuple[int, int]  # a process of a job: its rank and its life, as in `ProcessId`


class RankEnded(Message, frozen=True):
    """From the agent to every connected rank. `how` completes "rank 3 ..."."""

    rank: int
    how: str
    blamed: tuple[int, ...] = ()  # by it, if it only ended because they had failed


class FailureCause(Message, tag="Blame", frozen=True):
    """From a rank to the agent: if `rank` now fails, the first cause lies with `culprits`."""

    rank: int
    culprits: tuple[int, ...]
    incarnations: tuple[Who, ...] = ()  # of the replacements among all these


class ProcessId(Message, tag="Badge", frozen=True, array_like=True):
    """One process of a job."""

    rank: int  # in the first world
    incarnation: int  # 0, or for a replacement, which of the job's restarts it is
    peer: int  # its number in the engine, which no other process ever has
    port: int = 0  # where a replacement accepts rails


# From a rank to its agent:


class GaveUp(Message, frozen=True):
    """An uncaught exception is ending this rank, so it no longer handles the failure it blamed."""

    rank: int
    incarnation: int


class Subscribe(Message, frozen=True):
    """Send `Waiting`, `Evict` and `Died` on this connection, those that hold now first."""

    rank: int
    incarnation: int


class JoinState(Message, tag="Kit", frozen=True):
    """Keep this for replacements, and the shared memory that comes with it.

    It is also the answer to `GetJoinState`, once there is one.
    """

    terms: bytes


class GetJoinState(Message, tag="WantKit", frozen=True):
    pass


class RendezvousAddress(Message, tag="Directions", frozen=True):
    """From rank 0 of a job that spans nodes: the way to it. Also the answer to `GetRendezvousAddress`."""

    body: bytes


class GetRendezvousAddress(Message, tag="WantDirections", frozen=True):
    pass


class Ready(Message, frozen=True):
    """This replacement waits for the survivors to heal."""

    process_id: ProcessId


class Joined(Message, frozen=True):
    """This replacement is now a member."""

    process_id: ProcessId


class Dropped(Message, frozen=True):
    """The job has fenced that process, or has healed without it. It may still be running."""

    rank: int
    incarnation: int
    reason: str  # completes "rank 3 ..."


class LostTouch(Message, frozen=True):
    """The subscriber has given up on that process with no proof of its end.

    It says so before it casts any ballot without that process.
    """

    rank: int
    incarnation: int


class GroupHealed(Message, tag="Regrouped", frozen=True):
    """This rank has healed a group, and so is past the failures that it has blamed."""

    rank: int
    newcomers: tuple[Who, ...]


# From an agent to its subscribers:


class Waiting(Message, frozen=True):
    """All the replacements that are ready and have not joined."""

    process_ids: tuple[ProcessId, ...]


class Evict(Message, tag="Unfit", frozen=True):
    """That process must leave the job, since its GPU has failed."""

    rank: int
    incarnation: int
    reason: str


class Died(Message, frozen=True):
    """That process has ended, or its node has been given up. `how` completes "rank 3 ..."."""

    rank: int
    incarnation: int
    how: str
    witnessed: bool = False  # by its own agent; otherwise it may still be running
    estranged: tuple[Who, ...] = ()  # all of whom it had said `LostTouch`
