"""Notices how a `multiprocessing` worker ends, for a rank that is such a worker.

Older Pythons run a worker's finalizers while its exception is still propagating, and a forked
worker skips `atexit`. Newer ones first handle the exception and fix the exit code, and then run
`atexit`. So from Python 3.12, this module monitors every `raise` in the process.

It relies on the private names in `PRIVATE_NAMES`, and a test checks that each exists.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import CodeType

PRIVATE_NAMES = ("multiprocessing.process.BaseProcess._bootstrap", "multiprocessing.util.Finalize")

# The method that calls the worker's function. Frames are matched by name, since tools wrap it.
_BOOTSTRAP = "BaseProcess._bootstrap"
_SPARE_TOOLS = (3, 4)  # the ids in sys.monitoring that are not meant for debuggers and the like
# Run after the finalizers that end the worker's children and flush its queues.
_LAST = -sys.maxsize

_watchers: list[Callable[[BaseException], object]] = []


def watch(leave: Callable[[BaseException | None], bool]) -> None:
    """Call `leave` at the worker's end, with its exception or None. False makes the exit code 1."""

    def finalize() -> None:
        if not leave(_failure(sys.exception())):
            Finalize(None, sys.exit, [1], exitpriority=_LAST)

    Finalize(None, finalize, exitpriority=0)
    if sys.version_info >= (3, 12):
        _watchers.append(leave)
        tools = {sys.monitoring.get_tool(tool): tool for tool in _SPARE_TOOLS}
        # If no id is free, peers learn that this rank has exited, but not what it raised.
        if "ringway" not in tools and None in tools:
            event = sys.monitoring.events.RAISE
            sys.monitoring.use_tool_id(tools[None], "ringway")
            sys.monitoring.register_callback(tools[None], event, _on_raise)
            sys.monitoring.set_events(tools[None], event)


def _on_raise(code: CodeType, _offset: int, error: BaseException) -> None:
    # Leave now: a stored exception would keep the worker's variables alive and its files unflushed.
    if code.co_qualname == _BOOTSTRAP and (failure := _failure(error)) is not None:
        for leave in _watchers:
            leave(failure)


def _failure(error: BaseException | None) -> BaseException | None:
    """The error that the worker's function has failed with, given the propagating exception."""
    if error is None:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A forked worker also inherits the exception that its parent was handling.
    if not frames or frames[0].f_code.co_qualname != _BOOTSTRAP:
        return None
    if not isinstance(error, SystemExit):
        return error
    # torch.multiprocessing.spawn, for one, catches the exception and calls sys.exit(1).
    caught = error.__context__
    if error.code and isinstance(caught, Exception) and caught.__traceback__ is not None:
        return caught if caught.__traceback__.tb_frame in frames else None
    return None


def fail_after_atexit() -> None:
    """Make the exit code 1 in a forked worker, which runs `atexit` and then `os._exit`."""
    Finalize(None, _exit, exitpriority=_LAST)


def _exit() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
