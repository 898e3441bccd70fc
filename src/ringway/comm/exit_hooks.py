"""Leaving a job when the process ends, in whichever way it does."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable

from ringway import _engine
from ringway.comm.bootstrap.ancestry import worker_parent


class ExitHook:
    """Calls `leave` at exit, with the exception that ends the process, if any."""

    def __init__(self, leave: Callable[[BaseException | None], None]) -> None:
        self._leave: Callable[[BaseException | None], None] | None = leave
        self._pid = os.getpid()
        atexit.register(self._at_exit)
        # Before atexit, Python waits for threads and workers, which may never end. This hook,
        # which concurrent.futures uses too, comes earlier. It is refused once exit has begun.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(self._before_threads_end)  # type: ignore[attr-defined]
        if worker_parent():
            from ringway.comm import multiprocessing_exit

            multiprocessing_exit.watch(self._say)

    def cancel(self) -> None:
        """Not every hook can be taken back, but none need keep a job's memory until exit."""
        self._leave = None

    def _before_threads_end(self) -> None:
        if (error := _uncaught_exception()) is not None:
            self._say(error)

    def _at_exit(self) -> None:
        if self._say(_uncaught_exception()):
            return
        _engine.fail_at_exit()
        if worker_parent() and sys._getframe().f_back is not None:  # not the interpreter's own exit
            from ringway.comm import multiprocessing_exit

            multiprocessing_exit.fail_after_atexit()

    def _say(self, error: BaseException | None) -> bool:
        """Leave, unless this is a forked child, and say whether that went well."""
        try:
            if self._leave is not None and self._pid == os.getpid():
                self._leave(error)
        except BaseException as raised:
            import traceback

            traceback.print_exception(raised.with_traceback(None))
            return False
        return True


def raise_at_exit(error: BaseException) -> None:
    """Print an error that cannot be raised now when the process ends, and exit with code 1."""

    def fail(_uncaught: BaseException | None) -> None:
        hook.cancel()
        raise error

    hook = ExitHook(fail)


def _uncaught_exception() -> BaseException | None:
    """What is ending the process, if that is an exception."""
    # Prompts, debuggers and test runners also keep there the exceptions that they caught.
    last = getattr(sys, "last_traceback", None)
    if last is None or last.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value
