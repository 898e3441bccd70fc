"""The contents of a flows file, in bytes and seconds. The fields are the file's keys.

Each kind of quantity has a type of its own, by which the JSON reader picks its units and limits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

# Where a value is in a document: ("flows", 3, "size").
Location = tuple[str | int, ...]


class Size(float):
    """A number of bytes."""


class Time(float):
    """A number of seconds."""


class Hold(float):
    """A number of seconds that may be infinite."""


class Rate(float):
    """A number of bytes per second."""


class Limit(int):
    """The most flows that a link carries at once."""


class Priority(int):
    """A flow's priority."""


class Change(Struct, forbid_unknown_fields=True):
    """A link's new bandwidth, and when it takes effect."""

    at: Time
    bandwidth: Rate


class LinkSpec(Struct, forbid_unknown_fields=True):
    """A link as the file gives it. For a link of the topology, None keeps the value."""

    bandwidth: Rate | None = None
    latency: Time | None = None
    limit: Limit | None = None
    shared: bool | None = None
    changes: Sequence[Change] = ()
    fail: Sequence[Time] = ()
    restore: Sequence[Time] = ()


class FlowSpec(Struct, forbid_unknown_fields=True):
    """A flow as the file gives it."""

    size: Size
    source: str | None = None
    destination: str | None = None
    start: Time = Time()
    name: str | None = None
    path: Sequence[str] | None = None
    after: Sequence[str | int] = ()
    priority: Priority = Priority()
    latency: Time = Time()
    memory: Size | None = None
    hold: Hold = Hold()
    cancel: Time | None = None
    preempt: Sequence[Time] = ()
    resume: Sequence[Time] = ()


@dataclass(slots=True)
class Scenario:
    """All that a flows file holds."""

    error: Callable[[Location, str], ValueError]  # makes an error that names the place in the file
    flows: Sequence[FlowSpec]
    links: dict[str, LinkSpec] = field(default_factory=dict)
    memories: dict[str, float] = field(default_factory=dict)
    when_full: str = "wait"
    retry_delay: float = 1.0
