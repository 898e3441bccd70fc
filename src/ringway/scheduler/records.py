"""What the queue tells its users. `msgspec.to_builtins` makes any of these ready for JSON."""

from enum import StrEnum

import msgspec

from ringway.errors import Error


class QueueError(Error):
    """The queue cannot serve: its server does not start, its disk is full, or the like."""

    __module__ = "ringway.scheduler"

    def __init__(self, reason: str) -> None:
        super().__init__(legible(reason))  # it may name a path, and is sent and stored as UTF-8


class RefusedError(QueueError, ValueError):
    """The request is at fault: it can never fit, or names a program or job that is not there."""

    __module__ = "ringway.scheduler"


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    CANCELLED = "cancelled"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"there is no state {value!r}; there are {', '.join(cls)}")

    @property
    def ended(self) -> bool:
        return self not in (State.WAITING, State.RUNNING)


# What one rank needs, or what a machine has: "cpus", "gpus", "memory" in bytes, and other names.
Amounts = dict[str, float]


class Job(msgspec.Struct, frozen=True, gc=False):
    """A job, a whole array, or one task of an array. Times are seconds since the epoch.

    An array is running from its first task's start to its last task's end. It then has the worst
    state of its tasks: failed, timed-out, cancelled or succeeded, in that order.
    """

    id: int
    task: int | None  # its index, if this is one task of an array
    state: State
    name: str
    command: tuple[str, ...]  # for reading: bytes that are not UTF-8 are spelt out
    folder: str
    priority: int
    ranks: int
    nodes: int | None
    variants: tuple[Amounts, ...]  # per rank; it runs with one of them
    time_limit: float | None
    retries: int
    after: tuple[str, ...]
    submitted: float
    started: float | None
    ended: float | None
    attempts: int  # how often it was started; 0 for a whole array
    exit_code: int | None  # as a shell gives it; None for a whole array
    reason: str  # why it did not succeed
    variant: int | None  # which of `variants` its last attempt got
    cpus: tuple[int, ...]  # that its last attempt was bound to, on its first worker
    gpus: tuple[str, ...]  # their UUIDs
    tasks: dict[str, int] | None  # of a whole array: how many are in each state that any is in
    group: str | None  # of workers, that it asked for
    workers: tuple[str, ...]  # of its last attempt, in the order of their ranks
    grace: float  # seconds from SIGTERM to SIGKILL

    @property
    def label(self) -> str:
        """As users type it: "17", or "17.3" for task 3 of array 17."""
        return label(self.id, self.task)


class Output(msgspec.Struct, frozen=True):
    """A piece of what a job wrote. It may end within a line, or within a character."""

    id: int
    task: int | None
    attempt: int  # from 1
    stream: str  # "stdout" or "stderr"
    data: bytes


class WorkerStatus(msgspec.Struct, frozen=True):
    name: str
    group: str
    state: str  # "ready", "starting", "silent", or "lost" while its jobs may still be running
    capacity: Amounts
    free: Amounts
    running: int  # tasks
    cores: int
    numa_nodes: int
    gpus: tuple[dict[str, str], ...]  # each card's "id", "name" and "state"
    problems: tuple[str, ...]


class ServerStatus(msgspec.Struct, frozen=True):
    pid: int
    started: float
    version: str
    folder: str  # of the database, the logs and the server's own log
    capacity: Amounts
    free: Amounts
    by_hand: Amounts  # the part of the capacity that was set, not found
    waiting: int  # tasks
    running: int
    problems: tuple[str, ...]  # such as a full disk, or a GPU that gets no work
    engine: str  # "local", "slurm" or "ray"
    cluster: str  # the Slurm job or the Ray address
    workers: tuple[WorkerStatus, ...]


def legible(text: str) -> str:
    """Spell out the bytes of a path or an argument that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def label(job: int, task: int | None) -> str:
    return str(job) if task is None else f"{job}.{task}"
