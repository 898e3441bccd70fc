"""Waiting for an operation under asyncio, with no thread and no polling."""

import asyncio
import contextlib
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator

from ringway import _engine


class _Waker:
    """One eventfd for all that is awaited, open while anything is. The engine signals it.

    An operation signals only one descriptor, but the loops of several threads may await it. So all
    loops listen to the same one, and the first to hear it wakes the tasks of all.
    """

    def __init__(self) -> None:
        self.eventfd = -1
        self._lock = threading.RLock()  # the garbage collector may end a wait at any point
        self._waiting: dict[_engine.Operation, dict[asyncio.Event, asyncio.AbstractEventLoop]] = {}
        self._listeners: Counter[asyncio.AbstractEventLoop] = Counter()

    @contextlib.contextmanager
    def listening(self, operation: _engine.Operation) -> Iterator[asyncio.Event]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            if not self._listeners:
                self.eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._listeners[loop] += 1
            if self._listeners[loop] == 1:
                loop.add_reader(self.eventfd, self._rung)
            self._waiting.setdefault(operation, {})[done] = loop
        try:
            yield done
        finally:
            with self._lock:
                del self._waiting[operation][done]
                if not self._waiting[operation]:
                    del self._waiting[operation]
                    operation.notify(-1)
                self._listeners[loop] -= 1
                if not self._listeners[loop]:
                    del self._listeners[loop]
                    loop.remove_reader(self.eventfd)
                if not self._listeners:
                    os.close(self.eventfd)

    def _rung(self) -> None:
        with self._lock:
            try:
                os.eventfd_read(self.eventfd)
            except BlockingIOError:
                return  # another loop was first
            for operation in [operation for operation in list(self._waiting) if operation.poll()]:
                for done, loop in list(self._waiting.get(operation, {}).items()):
                    if loop is asyncio.get_running_loop():
                        done.set()
                    else:
                        with contextlib.suppress(RuntimeError):  # that loop is closed
                            loop.call_soon_threadsafe(done.set)


_bell = _Waker()


def _forget_bell() -> None:
    global _bell
    _bell = _Waker()


os.register_at_fork(after_in_child=_forget_bell)


async def until_done(operation: _engine.Operation) -> None:
    """Like `operation.wait(None)`, with the same warnings and timeout, but raising no fault."""
    with _bell.listening(operation) as done:
        waited = 0.0
        while not operation.notify(_bell.eventfd):
            patience = operation.check_timeout(waited)
            try:
                async with asyncio.timeout(None if patience == math.inf else patience - waited):
                    await done.wait()
            except TimeoutError:
                waited = patience
