"""The native engine. Its source is under native/."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Memory: TypeAlias = NDArray[Any] | int | None  # a contiguous array, or an address
_Datatype: TypeAlias = tuple[int, str]  # see ringway.comm.dtypes.Datatype

KERNELS: str  # the instruction set in use
OPS: tuple[str, ...]  # by their numbers

def collective(method: _Method, /) -> _Method:
    """Put a shortcut in front of a method of Group that is a collective call."""

def message(method: _Method, /) -> _Method:
    """Put a shortcut in front of a method of Group that sends or receives."""

def set_dtype(numpy_number: int, dtype: int, /) -> None:
    """Let shortcuts take arrays of this NumPy type."""

def set_status_type(named_tuple: type, /) -> None: ...
def has_kernel(dtype: int, op: int, /) -> bool: ...
def can_read(pid: int, address: int, value: int, /) -> bool:
    """Whether single copy works from that process, where `address` holds `value`."""

def bfloat16_bits(tensor: object, /) -> NDArray[np.uint16]: ...
def fail_at_exit() -> None:
    """Make the exit code 1, from within an atexit function."""

class Cause(Enum):
    MISMATCH = ...
    CRASHED = ...
    CONNECTION_REFUSED = ...
    RAISED = ...
    SILENT = ...
    LEFT = ...
    INTERRUPTED = ...
    DEADLINE = ...
    UNREACHABLE = ...
    NO_MEMORY = ...
    EVICTED = ...
    CLOSED = ...
    CANCELLED = ...
    TOO_LONG = ...
    TOO_SHORT = ...
    WRONG_DTYPE = ...

class RequestType(Enum):
    COLLECTIVE = ...
    SEND = ...
    RECEIVE = ...
    CLOSING = ...

class Call:
    """See native/engine/frame.hpp."""

    count: int
    digest: int
    root: int
    kind: int
    op: int
    dtype: int
    uneven: bool

class Fault:
    """See native/engine/fault.hpp."""

    cause: Cause
    ranks: list[int]
    text: str
    observer: int
    number: int
    calls: list[Call]
    sizes: list[int]

class RequestInfo:
    """The request that a fault or a warning is about."""

    type: RequestType
    call: Call  # of a collective, as is `number`
    number: int
    channel: int  # of a message, as are the next two; -1 matches any
    rank: int
    tag: int
    datatype: _Datatype  # of a receive's buffer

class PeerState(Enum):
    ALIVE = ...
    LEFT = ...
    RAISED = ...
    CRASHED = ...
    FENCED = ...
    UNREACHABLE = ...
    CONNECTION_REFUSED = ...

class MembershipEvent:
    """See native/engine/newsdesk.hpp."""

    peer: int
    state: PeerState
    text: bytes
    certain: bool

class Config:
    shared_memory_per_rank: int  # bytes of shared memory per rank
    def __init__(
        self,
        *,
        peer: int,
        peers: int,
        oversubscribed: bool,
        inline_limit: int,
        eager_limit: int,
        single_copy_limit: int,
        segment_size: int,
        buffer_memory: int,
        timeout: float,
        warn_after: float,
        heartbeat_timeout: float,
        spares: int = 0,
    ) -> None: ...

class Candidate(Protocol):
    """A pair of addresses that may make a rail. See native/tcp/setup.hpp."""

    @property
    def local_interface(self) -> int: ...
    @property
    def remote_interface(self) -> int: ...
    @property
    def source(self) -> str: ...
    @property
    def destination(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def speed(self) -> float: ...
    @property
    def label(self) -> str: ...

class Network(Protocol):
    """How to reach the peers that get no frames through shared memory."""

    @property
    def key(self) -> bytes: ...  # 16, derived from the job's secret
    @property
    def listeners(self) -> Sequence[int]: ...  # descriptors, which the engine duplicates
    @property
    def local_peers(self) -> Sequence[int]: ...  # those of this host, this one included, by seat
    @property
    def routes(self) -> Sequence[Sequence[Candidate]]: ...
    @property
    def endpoints(self) -> Sequence[tuple[int, int]]: ...  # by peer: its route, and its port
    @property
    def first_sequence(self) -> int | None: ...  # None for a random one
    @property
    def only_tcp(self) -> bool: ...  # neighbours get theirs over rails too

class Engine:
    def __init__(self, config: Config, shared_memory: int, network: Network | None = None) -> None:
        """`shared_memory` has a seat for each neighbour. With no other neighbour, it may be -1."""
    def paths(self, peer: int, /) -> list[tuple[str, bool, str, float, int]]:
        """For each candidate: label, whether up, why not, bytes per second, and bytes sent.

        Asking has the peer dialled, if it is on another host and has not been used yet.
        """
    def stop(self, exit_reason: str | None) -> None:
        """Leave the job. With last words, peers see a failure."""
    # For the membership protocol; see native/engine/engine.hpp.
    def subscribe(self, eventfd: int, /) -> None: ...
    def take_events(self) -> list[MembershipEvent]: ...
    def send_membership(self, peer: int, message: bytes, about: GroupHandle | None) -> None: ...
    def set_eager_polling(self, on: bool, /) -> None: ...
    def expect_group(self, group: int, expected: bool, /) -> None:
        """Group 0 stands for whichever is opened next."""
    def add_peer(self, peer: int, port: int, /) -> None: ...
    def drop_peer(self, peer: int, /) -> None: ...
    def evicted(self) -> bool: ...

class GroupHandle:
    """A group. Its methods trust their arguments, and give operations that are not yet started."""

    timeout: float
    def __init__(
        self, engine: Engine, id: int, peers: Sequence[int], planner: object, reporter: object, /
    ) -> None: ...
    def collective(
        self,
        kind: int,
        dtype: int,
        count: int,
        input: _Memory,
        output: _Memory,
        op: int = 0,
        root: int = 0,
        digest: int = 0,
        input_bounds: Sequence[int] | None = None,
        output_bounds: Sequence[int] | None = None,
    ) -> Operation: ...
    def allreduce(self, dtype: int, op: int, count: int, address: int, /) -> None:
        """Run one in place, at once."""
    def send(
        self,
        channel: int,
        tag: int,
        dest: int,
        data: _Memory,
        size: int,
        blocking: bool,
        datatype: _Datatype | None = None,
    ) -> Operation:
        """Without a `datatype`, the message is raw bytes."""
    def receive(
        self,
        channel: int,
        tag: int,
        source: int,
        data: _Memory,
        capacity: int,
        datatype: _Datatype | None = None,
        exact: bool = False,
    ) -> Operation:
        """With None for `data`, the engine allocates what the message needs.

        With `exact`, a message that does not fill the buffer is refused.
        """
    def vote(self, digest: int, ballot: int, /) -> int:
        """The sum of all members' ballots, which the engine also keeps as the verdict."""
    def last_vote(self) -> tuple[int, int]:
        """How many votes have been finished here, and the last one's sum."""
    def revoke_if_member_failed(self) -> None: ...
    def closing(self) -> Operation: ...
    def interrupt(self) -> None:
        """Revoke the group, because this rank has left a call half done."""

class Operation:
    def unpack(self, source: _Memory, views: list[Any], owner: object, /) -> None:
        """Have the engine copy the result from `source` into the views before it is done.

        The views are ringway.comm.arrays.StridedView, and `owner` keeps their memory alive.
        """
    def start(self) -> bool:
        """Start it, and say whether it is done already."""
    def run(self) -> None:
        """Start it if need be, and wait. If this raises, the operation is over."""
    def wait(self, timeout: float | None) -> None:
        """Wait. A timeout or a signal raises, and leaves the operation as it is."""
    def poll(self) -> bool: ...
    def succeeded(self) -> bool: ...
    def usage_error(self) -> Cause | None:
        """Why it has failed, if that is a mistake in the program that no other call reports."""
    def check_timeout(self, waited: float, /) -> float:
        """Warn or raise as `wait` would after so many seconds, and say when to ask again."""
    def notify(self, eventfd: int, /) -> bool:
        """Have it signal `eventfd` (-1: nothing) when done, and say whether it already is."""
    def cancel(self) -> bool: ...
    def abandon(self) -> None: ...
    def status(self) -> tuple[int, int, int]: ...
    def take_allocated(self) -> NDArray[np.uint8]: ...
    def take_adopted(self) -> tuple[NDArray[np.uint8], int]:
        """The result of a collective that began untyped, and the dtype that it has taken."""

class Timeline:
    """Flows in virtual time; see native/flows/timeline.hpp. It trusts the values that it gets."""

    now: float
    ended_count: int
    def __len__(self) -> int: ...
    def add_link(self, bandwidth: float, shared: bool, /) -> int: ...
    def set_bandwidth(self, link: int, bandwidth: float, /) -> None: ...
    def add_route(self, links: Sequence[int], /) -> int: ...
    def add(
        self, size: float, route: int, priority: int, start: float, latency: float, /
    ) -> int: ...
    def add_many(
        self,
        size: NDArray[np.float64],
        route: NDArray[np.int32],
        priority: NDArray[np.int32],
        start: NDArray[np.float64],
        latency: NDArray[np.float64],
        /,
    ) -> None: ...
    def add_dependency(self, flow: int, on: int, /) -> None: ...
    def add_dependencies(self, flow: NDArray[np.int32], on: NDArray[np.int32], /) -> None: ...
    def watch(self, flow: int, /) -> None: ...
    def hold(self, flow: int, /) -> None: ...
    def admit(self, flow: int, /) -> None: ...
    def cancel(self, flow: int, /) -> None: ...
    def run(self, until: float, instants: int, /) -> bool: ...
    def take_notices(self) -> list[int]: ...
    def stage(self, flow: int, /) -> int: ...
    def began(self, flow: int, /) -> float:
        """Infinite until it has, as is the next."""
    def ended(self, flow: int, /) -> float: ...
    def size(self, flow: int, /) -> float: ...
    def remaining(self, flow: int, /) -> float: ...
    def rate(self, flow: int, /) -> float: ...
    def load(self, link: int, /) -> float:
        """The sum of the rates on a shared link."""
    def dependencies(self, flow: int, /) -> list[int]:
        """Those that have not finished. This and the next look at every flow."""
    def crossing(self, link: int, /) -> list[int]: ...
    def carried(self) -> NDArray[np.float64]:
        """Bytes so far, by link."""
    def stages(self) -> NDArray[np.uint8]: ...
    def beginnings(self) -> NDArray[np.float64]: ...
    def endings(self) -> NDArray[np.float64]: ...
