"""What a job's owner, its agent and the agent's GPU monitor say to each other.

`Output` has a socket of its own, so that a reader who falls behind holds up no other message.
"""

import signal

from ringway.control.framing import Message
from ringway.control.messages import Who
from ringway.launch.grace import GRACE
from ringway.launch.shares import RankRange

STDOUT, STDERR = 1, 2
AGENT = -1  # in place of a rank, for the agent's own lines


class Allocation(Message, frozen=True):
    """A rank's place on its host."""

    gpus: tuple[str, ...]  # UUIDs
    near: tuple[int, ...] = ()  # the CPUs that are nearest to them, if known


class GpuRequest(Message, frozen=True):
    """The GPU options, as the user gave them."""

    per_rank: int | None
    ring: str | None
    shunned: dict[str, str]  # cards that failed before the job was restarted, and why


class ClusterSpec(Message, frozen=True):
    """The job is to run on the nodes of an engine."""

    engine: str
    nodes: int | None
    folder: bytes
    umask: int
    chosen: list[bytes]  # the variables that the caller gave, which hold on every node
    silence: float  # seconds after which a node counts as lost, and ends its ranks


class NodeSpec(Message, frozen=True):
    """What an agent on one of those nodes needs to know."""

    share: RankRange
    name: str  # of the node
    folder: bytes
    umask: int
    cpus: int | None  # that the engine has reserved, if it says
    silence: float
    has_stdin: bool


class Start(Message, frozen=True):
    """The owner's first message. With it come the output socket and, if any, rank 0's stdin.

    Arguments and variables are bytes because they need not be UTF-8.
    """

    job: str
    size: int
    command: list[bytes]
    environment: dict[bytes, bytes]
    bind: bool
    gpus: GpuRequest | None = None  # None leaves the GPUs to the ranks
    survive: bool = False
    restarts: int = 0  # how many replacements the job may have
    spread: ClusterSpec | None = None
    posting: NodeSpec | None = None
    grace: float = GRACE  # seconds from the signal that ends the job to SIGKILL

    @property
    def share(self) -> RankRange:
        return self.posting.share if self.posting else RankRange(0, 0, self.size)


class Stop(Message, frozen=True):
    """Send the ranks this signal, and kill those that are still there after a grace."""

    signal: int


class Notify(Message, frozen=True):
    """Pass SIGUSR1 or SIGUSR2 on to the ranks. The job goes on."""

    signal: int


class Suspend(Message, frozen=True):
    """Stop every process of the job, and the clock of any grace."""


class Resume(Message, frozen=True):
    """Undo `Suspend`."""


Order = Start | Stop | Notify | Suspend | Resume


class Output(Message, frozen=True):
    """What a rank wrote to STDOUT or STDERR. No data means that the stream has ended."""

    rank: int
    stream: int
    data: bytes
    incarnation: int = 0


class JobWarning(Message, frozen=True):
    """What the user should hear of, though the job goes on."""

    text: str


class RankExit(Message, tag="Ending", frozen=True):
    """How a rank ended. `status` is its exit code, or minus the signal that killed it."""

    rank: int
    status: int
    forced: bool = False  # the agent had already told it to end
    incarnation: int = 0  # which of the job's replacements it was, if any
    joined: bool = True  # false for a replacement that no group took in
    dropped: bool = False  # the job had gone on without it
    unfit: str = ""  # why its GPU had failed
    blames: tuple[Who, ...] = ()  # all whom it ever blamed
    node: str = ""  # its name, under an engine
    lost: str = ""  # what became of that node, if nothing else is known of the process

    @property
    def failed(self) -> bool:
        return bool(self.unfit) if self.forced else self.status != 0

    @property
    def exit_code(self) -> int:
        """As a shell gives it."""
        if self.lost:
            return 1
        return self.status if self.status >= 0 else 128 - self.status

    @property
    def how(self) -> str:
        """Completes "rank 3 ..."."""
        return f"was lost, as {self.lost}" if self.lost else how_it_ended(self.status)


class NodeStatus(Message, frozen=True):
    """What the agents of a job must know of each other. For several nodes: what holds on any."""

    busy: bool = False  # a process runs, or has yet to start
    working: bool = False  # and one that is not dropped
    members: bool = False  # and one that a replacement could join
    forming: bool = False  # a rank's init() has yet to get as far as a running engine
    called_init: bool = False
    miscarried: bool = False  # a rank has ended without getting that far
    failing: bool = False  # the ranks are in their grace after a failure

    @classmethod
    def at_first(cls) -> "NodeStatus":
        return cls(busy=True, working=True, members=True, forming=True)


class Report(Message, frozen=True):
    """The agent's last word, once no process of the job is left."""

    endings: list[RankExit]  # in the order in which they happened
    blame: dict[int, tuple[int, ...]]  # whom each rank last blamed, unless it has healed since
    signal: int | None  # that stopped the job
    refusal: str | None  # why not all ranks could be started
    called_init: bool  # some rank did
    stillborn: bool  # a rank ended before there was a group to heal
    failed_cards: dict[str, str]  # why, by UUID


class Reallocate(Message, frozen=True):
    """To the GPU monitor, which has had `Start` before: find cards for this rank's replacement."""

    rank: int
    in_use: list[str]  # by processes that still run


# From the GPU monitor:


class Allocated(Message, frozen=True):
    seats: list[Allocation] | None  # by rank; None leaves the GPUs to the ranks
    concerns: tuple[str, ...]


class Refused(Message, frozen=True):
    reason: str


class Reallocated(Message, frozen=True):
    rank: int
    seat: Allocation | None
    reason: str = ""  # why there is none


class GpuFailed(Message, frozen=True):
    """One of the job's cards. `reason` completes "GPU-… "."""

    card: str
    reason: str


Finding = Allocated | Refused | Reallocated | GpuFailed | JobWarning


def how_it_ended(status: int) -> str:
    """`status` is a process's exit code, or minus the signal that killed it."""
    return f"exited with code {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
