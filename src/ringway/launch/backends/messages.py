"""What an owner may ask of a backend, and what passes between owner, backend driver and node shim."""

from ringway.control.framing import Message
from ringway.errors import Error

BEATS_PER_SILENCE = 10


class BackendError(Error):
    """The engine cannot give what was asked. The text is one line, for the user."""


class Gang(Message, frozen=True):
    """Nodes for one job, with a CPU for each rank. They all arrive at once, or none does."""

    ranks: int
    nodes: int | None = None  # None: those of the Slurm allocation, or as few as will do
    gpus_per_rank: int = 0


class EveryNode(Message, frozen=True):
    """All of the Ray cluster or the Slurm allocation, as nodes join, leave and come back."""


# From the owner to the backend driver:


class Request(Message, frozen=True):
    program: str
    wish: Gang | EveryNode
    silence: float
    grace: float


# From the backend driver to a node shim, through the engine:


class ShimConfig(Message, frozen=True):
    """It is all of the node shim's standard input."""

    secret: bytes
    address: str  # of the backend driver; if empty, srun knows it
    port: int
    seat: int  # the tasks of one srun have this one and the next ones
    program: str
    silence: float
    grace: float


# From a node shim to the backend driver:


class Hello(Message, frozen=True):
    """The first message on a lifeline."""

    seat: int
    name: str
    address: str
    python: str
    cpus: int | None  # if Slurm says
    variables: dict[str, str]


class Stream(Message, frozen=True):
    """The only message on a stream. The backend driver answers with a `Heartbeat` on the lifeline."""

    seat: int


class Heartbeat(Message, frozen=True):
    """It goes both ways."""


class Exited(Message, frozen=True):
    """The program has ended, and all that it started. What it wrote has arrived."""

    reason: str  # completes "node2 ..."


# From the backend driver to the owner:


class NodeConnected(Message, frozen=True):
    """It comes with the stream's descriptor."""

    hello: Hello
    ranks: int
    last: bool  # of those that arrive together


class NodeLost(Message, frozen=True):
    """The program on that node is lost for good. Its stream ends, after all that has arrived.

    With `ended`, the engine or the node says so, or its connection has closed, which is no proof
    that its processes are gone. Otherwise the node has only fallen silent, and a second `NodeLost`
    follows if the engine gives it up. Every node ends this way, also one whose program has exited.
    """

    id: int
    ended: bool
    reason: str  # completes "node2 ..."


class Notice(Message, frozen=True):
    """A line for the user, such as that the request waits for resources."""

    text: str


class Failed(Message, frozen=True):
    reason: str


def spread(ranks: int, nodes: int) -> list[int]:
    """How many ranks each node has. The first ones take what is left over."""
    each, more = divmod(ranks, nodes)
    return [each + (node < more) for node in range(nodes)]
