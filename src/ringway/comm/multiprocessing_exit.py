"""How a worker of `multiprocessing` ends, for a rank that is one.

Older Pythons run a worker's finalizers while its exception is still in flight, and a forked one
skips `atexit`. Newer ones first handle the exception and fix the exit code, and then run `atexit`.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import CodeType

_BOOTSTRAP = "BaseProcess._bootstrap"  # calls the worker's function; by name, as tools wrap it
_SPARE_TOOLS = (3, 4)  # the ids in sys.monitoring that are not meant for debuggers and the like
_LAST = -sys.maxsize  # other finalizers end the worker's children, and finish what its queues send

_watchers: list[Callable[[BaseException], object]] = []


def watch(leave: Callable[[BaseException | None], bool]) -> None:
    """Call `leave` when the worker ends, with its failure. If that says no, the exit code is 1."""

    def finalize() -> None:
        if not leave(_failure(sys.exception())):
            Finalize(None, sys.exit, [1], exitpriority=_LAST)

    Finalize(None, finalize, exitpriority=0)
    if sys.version_info >= (3, 12):
        _watchers.append(leave)
        tools = {sys.monitoring.get_tool(tool): tool for tool in _SPARE_TOOLS}
        # With no id left, peers learn that this rank has exited, but not what it raised.
        if "ringway" not in tools and None in tools:
            event = sys.monitoring.events.RAISE
            sys.monitoring.use_tool_id(tools[None], "ringway")
            sys.monitoring.register_callback(tools[None], event, _on_raise)
            sys.monitoring.set_events(tools[None], event)


def _on_raise(code: CodeType, _offset: int, error: BaseException) -> None:
    # At once: to keep the exception would keep the worker's variables, and its files unflushed.
    if code.co_qualname == _BOOTSTRAP and (failure := _failure(error)) is not None:
        for leave in _watchers:
            leave(failure)


def _failure(error: BaseException | None) -> BaseException | None:
    """What the worker's function has failed with, given the exception in flight."""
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
    """For a forked worker, which runs `atexit` by itself and then calls `os._exit`."""
    Finalize(None, _exit, exitpriority=_LAST)


def _exit() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
