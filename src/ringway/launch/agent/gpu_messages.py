"""The messages between an agent and its GPU monitor.

The agent first sends `Watch`. The monitor then sends a `GpuSnapshot` at once and at each change,
and answers each request. A request carries all that it needs, so a restarted monitor can answer it.
"""

from msgspec import field

from ringway.control.framing import Message
from ringway.launch.messages import Allocation, GpuRequest

# From the agent:


class Watch(Message, frozen=True):
    """Watch the GPUs that are visible under these variables, with the settings that they give."""

    environment: dict[bytes, bytes]


class Allocate(Message, frozen=True):
    """Choose GPUs for so many ranks."""

    request: GpuRequest
    ranks: int


class Reallocate(Message, frozen=True):
    """Choose the GPUs of this rank's replacement."""

    request: GpuRequest
    rank: int
    by_rank: dict[int, tuple[str, ...]]  # the GPUs that each rank on this node has been given
    in_use: list[str]  # the GPUs of processes that still run


MonitorRequest = Watch | Allocate | Reallocate


# From the monitor:


class Gpu(Message, tag="Card", frozen=True):
    """One GPU and its health. A queue's agent passes it on to the server."""

    uuid: str
    name: str
    cpus: tuple[int, ...] = field(name="near")  # the CPUs that are nearest, if known
    state: str  # a `ringway.health.State`
    usable: bool  # new work may go there
    reasons: tuple[str, ...]  # for the state, the worst first

    @property
    def failed(self) -> bool:
        return self.state == "failed"


class GpuSnapshot(Message, frozen=True):
    """The state of the node's GPUs."""

    gpus: list[Gpu]
    bandwidths: dict[str, dict[str, float]]  # between two GPUs, by their UUIDs, where known
    problem: str  # why GPUs may be missing
    # What has got worse since the last snapshot: a GPU's UUID, or None for the host, and a text.
    warnings: tuple[tuple[str | None, str], ...] = ()


class Allocated(Message, frozen=True):
    """The answer to `Allocate`."""

    allocations: list[Allocation] | None  # by local rank; None leaves the GPUs to the ranks
    warnings: tuple[str, ...]


class AllocationFailed(Message, frozen=True):
    """The answer to `Allocate` if the job cannot have its GPUs."""

    reason: str


class Reallocated(Message, frozen=True):
    """The answer to `Reallocate`."""

    rank: int
    gpus: tuple[str, ...]  # empty if there are too few
    reason: str = ""  # why there are too few


MonitorEvent = GpuSnapshot | Allocated | AllocationFailed | Reallocated
