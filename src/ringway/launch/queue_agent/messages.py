"""What a queue's server and a machine's agent say to each other.

On each connection the agent first sends `Attached`, and the server sends nothing before it has
that. `NodeResources` follows once it is known, and again at each change. Every `Launch` leads to one
`Ended`, which is told to each new server until one has sent `Acknowledge`.

An agent that an engine has carried to a node has only one connection, which begins with `InitRemote`.

An agent may outlast an upgrade, and its journal holds `Ended` and `Acknowledge`. So keep the names
of classes and fields, and give a new field a default.
"""

from typing import Literal, NamedTuple, Self

from msgspec import field

from ringway.control.framing import Message
from ringway.launch.grace import GRACE
from ringway.launch.messages import Notification, RankExit, RankRange
from ringway.topology.cpus import Core

LINGER = 60.0  # seconds for which an agent stays with no job and no server
LOG_CHUNK = 1 << 20
RENEWALS_PER_LEASE = 20


class Attempt(NamedTuple):
    """One run of one task. The server picks the numbers, and never uses the three again."""

    job: int
    task: int  # its index in an array; otherwise any constant
    number: int


# From the server:


class Program(Message, frozen=True):
    """What the tasks of a job share. It holds until `Forget` or the end of the connection."""

    job: int
    command: list[bytes]
    folder: bytes
    environment: dict[bytes, bytes]
    umask: int = 0o022


class Forget(Message, frozen=True):
    """That job's `Program` is not needed for now. Attempts that were launched are not affected."""

    job: int


class RankResources(Message, tag="Place", frozen=True, array_like=True):
    """What one rank gets."""

    cpus: tuple[int, ...] = ()  # hardware threads, as in `Core.cpus`; none leaves it unbound
    gpus: tuple[str, ...] = ()  # UUIDs, as many for each rank; ranks may share a card
    threads: int = 1  # OMP_NUM_THREADS, unless the program's environment has a number of threads


class NodePart(Message, tag="Span", frozen=True):
    """An agent's part in an attempt that has ranks on several machines."""

    share: RankRange
    size: int
    address: str  # of rank 0's machine
    port: int  # there, for MASTER_PORT


class Launch(Message, frozen=True):
    """Run the job's `Program`. Ignored if the attempt runs, or has an unacknowledged end."""

    attempt: Attempt
    places: list[RankResources]  # by rank
    variables: dict[bytes, bytes] = field(default_factory=dict)  # on top of the program's
    time_limit: float | None = None  # seconds
    grace: float = GRACE  # seconds from SIGTERM to SIGKILL
    span: NodePart | None = None


class Cancel(Message, frozen=True):
    """SIGTERM, then SIGKILL after its grace. Ignored unless the attempt runs."""

    attempt: Attempt


class Abort(Message, tag="Doom", frozen=True):
    """A rank has failed. The server tells the attempt's other agents, which then end theirs."""

    attempt: Attempt


class Notify(Message, tag="Posted", frozen=True):
    """From one agent of an attempt, through the server, to its other agents."""

    attempt: Attempt
    notification: Notification


class LeaseGrant(Message, tag="Renew", frozen=True):
    """The answer to the `LeaseRequest` of that time."""

    time: float


class Acknowledge(Message, frozen=True):
    """These ends are safely recorded. If the agent is killed, one may still be told again."""

    attempts: list[Attempt]


class Quit(Message, frozen=True):
    """Cancel whatever runs, tell the ends, and exit. Unacknowledged ends stay in the journal."""


Command = Program | Forget | Launch | Cancel | Abort | Notify | LeaseGrant | Acknowledge | Quit


# From the agent:

# "lost": its agent died under it. "gpu-failed" and "lost" are no fault of the job's.
Result = Literal["succeeded", "failed", "timed-out", "cancelled", "gpu-failed", "lost"]


class Ended(Message, frozen=True):
    """No process of the attempt is left, and its logs are complete."""

    attempt: Attempt
    result: Result
    exit_code: int | None  # as a shell gives it; None if it could not start, or was lost
    reason: str  # such as "rank 1 was killed by SIGSEGV"; may be empty if it succeeded
    started: float  # seconds since the epoch
    ended: float
    began: bool = True  # false if not even its first rank could be started
    # With a `NodePart`, if nothing but its ranks has ended it: what it takes to find the first cause.
    exits: tuple[RankExit, ...] = field(default=(), name="endings")
    blame: tuple[tuple[int, tuple[int, ...]], ...] = ()


class Attached(Message, frozen=True):
    """An attempt in neither list never started, or was acknowledged.

    No order of an earlier server acts from now on, so send `Program` and `Cancel` again.
    """

    pid: int  # the agent's
    running: list[Attempt]
    ended: list[Ended]
    # False after a crash of the machine or damage to the journal. Then an attempt in neither list
    # does not run either, but it may have: count it as lost.
    complete: bool = True


class Gpu(Message, tag="Card", frozen=True):
    uuid: str
    name: str
    cpus: tuple[int, ...] = field(name="near")  # the CPUs that are nearest, if known
    state: str  # a `ringway.health.State`
    usable: bool  # new work may go there
    reasons: tuple[str, ...]  # for the state, the worst first


class NodeResources(Message, tag="Machine", frozen=True):
    """What the agent may use. Cards keep their places in the list."""

    cores: list[Core]  # those of the agent's affinity mask
    quota: float | None  # how many CPUs' worth of time the cgroup allows
    memory: int  # bytes, within the cgroup's limit
    gpus: list[Gpu] = field(default_factory=list)
    bandwidths: list[list[float]] = field(default_factory=list)  # between them; 0 if unknown
    problem: str = ""  # why GPUs may be missing, or are not watched


class LogText(Message, frozen=True):
    """At most LOG_CHUNK bytes of output. A carried agent sends all of it so, in order."""

    attempt: Attempt
    stream: int  # 1 for stdout, 2 for stderr
    data: bytes


class LeaseRequest(Message, tag="Pulse", frozen=True):
    """A carried agent asks for its lease to be renewed."""

    time: float  # on its own clock


class Leaving(Message, frozen=True):
    """A carried agent has been told to end. It starts nothing more, and its ends follow."""


Event = Attached | NodeResources | Ended | LogText | Abort | Notify | LeaseRequest | Leaving


# To a new agent, before all else:


class InitLocal(Message, tag="Settle", frozen=True):
    folder: bytes
    linger: float


class InitRemote(Message, tag="Enlist", frozen=True):
    """In place of `InitLocal`, to a carried agent."""

    secret: bytes  # of the queue; the names of attempts follow from it
    lease: float  # seconds
    leftovers: list[Attempt]  # of earlier agents there: it ends them, and tells them as lost


class InitFailed(Message, tag="Unsettled", frozen=True):
    """The agent's only message, if it cannot use its folder."""

    reason: str

    @classmethod
    def by(cls, error: Exception, folder: bytes) -> Self:
        why = getattr(error, "strerror", None) or error
        return cls(f"cannot start an agent in {folder.decode(errors='backslashreplace')}: {why}")
