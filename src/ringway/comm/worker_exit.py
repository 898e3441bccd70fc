"""How a worker of `multiprocessing` ends, for a rank that is one.

Older Pythons run a worker's finalizers while its exception is still in flight, and a forked one
skips `atexit`. Newer ones first handle the exception and fix the exit code, and then run `atexit`.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from types import CodeType

_BOOTSTRAP = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
_SPARE_TOOLS = (3, 4)  # the ids in sys.monitoring that are not meant for debuggers and the like

_raised: BaseException | None = None


def watch(at_end: Callable[[], None]) -> None:
    """Have `at_end` called among the finalizers, and keep the worker's exception."""
    Finalize(None, at_end, exitpriority=0)
    if sys.version_info >= (3, 12):
        tools = {sys.monitoring.get_tool(tool): tool for tool in _SPARE_TOOLS}
        if "ringway" not in tools and None in tools:
            event = sys.monitoring.events.RAISE
            sys.monitoring.use_tool_id(tools[None], "ringway")
            sys.monitoring.register_callback(tools[None], event, _on_raise)
            sys.monitoring.set_events(tools[None], event)


def _on_raise(code: CodeType, _offset: int, error: BaseException) -> None:
    global _raised
    if code is _BOOTSTRAP:
        _raised = error


def exception() -> BaseException | None:
    """What the worker's function has raised, unless that was to exit."""
    error = sys.exception() if _raised is None else _raised
    if error is None or error.__traceback__ is None or isinstance(error, SystemExit):
        return None
    # A forked worker also inherits the one that its parent was handling.
    return error if error.__traceback__.tb_frame.f_code is _BOOTSTRAP else None


def fail() -> None:
    """From `atexit`: exit with code 1, once the other finalizers have run."""
    Finalize(None, _exit, exitpriority=-sys.maxsize)


def _exit() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
