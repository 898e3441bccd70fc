"""What non-blocking calls and receives return. native/bindings/ implements the requests."""

from typing import NamedTuple

from ringway._engine import NO_RANK, Request, wait_all, wait_any

__all__ = ["NO_RANK", "Request", "Status", "wait_all", "wait_any"]


class Status(NamedTuple):
    """The sender, the tag and the size in bytes of a received message."""

    source: int
    tag: int
    nbytes: int


Status.__module__ = "ringway"
