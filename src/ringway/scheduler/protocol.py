"""What clients and the server say to each other: one request on a connection, and its answer.

A client whose connection ends unanswered asks again, so each request can safely be repeated.
A server may outlast an upgrade. It then refuses a job that has a field which it does not know.
"""

from typing import Annotated, Self

from msgspec import Meta, field, msgpack
from msgspec.structs import astuple

from ringway.control.framing import Message
from ringway.scheduler.records import Amounts, RefusedError, ServerStatus

MAX_AMOUNT = 1e15

Ref = tuple[int, int | None]  # a job, and one task of it if not the whole is meant


class Spec(Message, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """All of a job that never changes, but its environment. The database holds it in this form."""

    command: tuple[bytes, ...]
    folder: bytes
    umask: int
    ranks: int
    nodes: int | None
    variants: tuple[Amounts, ...]
    time_limit: float | None
    retries: int
    after: tuple[Ref, ...]
    group: str | None = None
    grace: float | None = None  # None for the default

    def pack(self) -> bytes:
        """Encode it without the optional fields at its end that are not set.

        An older server or database reader then takes every job that uses no newer option.
        """
        fields = list(astuple(self))
        while fields[-1] is None:
            fields.pop()
        return msgpack.encode([self.__struct_config__.tag, *fields])


class Submit(Message, frozen=True, forbid_unknown_fields=True):
    """Answered with the job's id. A `token` that is on record gets the id that it got before."""

    token: bytes
    name: str
    spec: Spec
    environment: dict[bytes, bytes]
    priority: int
    array: list[int] | None


class Wait(Message, frozen=True):
    """Answered once the ends of all of these are on record."""

    refs: list[Ref]


class Cancel(Message, frozen=True):
    refs: list[Ref]


class Why(Message, frozen=True):
    ref: Ref


class Prioritize(Message, frozen=True):
    job: int
    priority: int


class Prune(Message, frozen=True):
    jobs: list[int]


class Configure(Message, frozen=True):
    """Set these amounts and groups, after forgetting the earlier ones if `detect`."""

    amounts: dict[str, Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]]
    detect: bool
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Status(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    cancel: bool
    requeue: bool = False  # what runs on a cluster's nodes may be ended, to run again


Request = Submit | Wait | Cancel | Why | Prioritize | Prune | Configure | Status | Stop


class Done(Message, frozen=True):
    number: int = 0
    text: str = ""
    status: ServerStatus | None = None


class Failed(Message, frozen=True):
    reason: str
    refused: bool = False  # the request is at fault

    @classmethod
    def by(cls, error: Exception) -> Self:
        return cls(str(error), isinstance(error, RefusedError))


Answer = Done | Failed


class Stalled(Message, frozen=True):
    """To a `Wait`, ahead of its answer: no job can start for now."""

    reason: str


class Serve(Message, frozen=True):
    """To a new server from its starter, who gets an `Answer`.

    No job starts until the starter has closed that socket, so its own request comes first.
    """

    folder: bytes
    engine: str | None = None  # None: that of the last server
    needs_nodes: bool = True  # else it serves even if the engine is out of reach
