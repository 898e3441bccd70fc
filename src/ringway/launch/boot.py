"""Starts a job's agent process, if possible before the job is known.

This is apart from `agent_handle` so that `ringway run` can use it before it imports anything slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ringway.control.process import Child, start_module
from ringway.launch.masks import USER_SIGNALS, blocked

_AGENT = "ringway.launch.agent_main"

_spare: list[Child] = []


def idle_agent() -> Child:
    """Return an agent process that waits for its `Start`, and the socket to it."""
    return _spare.pop() if _spare else _boot_agent()


@contextmanager
def agent_in_advance() -> Iterator[None]:
    """Start the next job's agent now, so that it does its imports while the caller does its own."""
    with suppress(OSError):  # the job will meet the error again, and report it
        _spare.append(_boot_agent())
    try:
        yield
    finally:
        while _spare:
            process, sock = _spare.pop()
            sock.close()
            process.kill()
            process.wait()


def _boot_agent() -> Child:
    with blocked(USER_SIGNALS):
        return start_module(_AGENT)
