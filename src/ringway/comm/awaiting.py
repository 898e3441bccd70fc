"""Waits for a request under asyncio, with no thread and no polling."""

import asyncio
import contextlib
import math
import os
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

from ringway._engine import Request


class _Waker:
    """Wakes the tasks that await requests. Its eventfd is open while any task waits.

    A request signals only one descriptor, but the event loops of several threads may await it.
    So all loops listen to the same eventfd, and the first to read it wakes the tasks of all.
    """

    def __init__(self) -> None:
        self.eventfd = -1
        self._lock = threading.RLock()  # The garbage collector may end a wait at any point.
        self._waiting: dict[Request[Any], dict[asyncio.Event, asyncio.AbstractEventLoop]] = {}
        self._listeners: Counter[asyncio.AbstractEventLoop] = Counter()

    @contextlib.contextmanager
    def listening(self, request: Request[Any]) -> Iterator[asyncio.Event]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            if not self._listeners:
                self.eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._listeners[loop] += 1
            if self._listeners[loop] == 1:
                loop.add_reader(self.eventfd, self._on_readable)
            self._waiting.setdefault(request, {})[done] = loop
        try:
            yield done
        finally:
            with self._lock:
                del self._waiting[request][done]
                if not self._waiting[request]:
                    del self._waiting[request]
                    request._notify(-1)
                self._listeners[loop] -= 1
                if not self._listeners[loop]:
                    del self._listeners[loop]
                    loop.remove_reader(self.eventfd)
                if not self._listeners:
                    os.close(self.eventfd)

    def _on_readable(self) -> None:
        with self._lock:
            try:
                os.eventfd_read(self.eventfd)
            except BlockingIOError:
                return  # Another loop has read it first.
            for request in [request for request in list(self._waiting) if request._poll()]:
                for done, loop in list(self._waiting.get(request, {}).items()):
                    if loop is asyncio.get_running_loop():
                        done.set()
                    else:
                        with contextlib.suppress(RuntimeError):  # That loop is closed.
                            loop.call_soon_threadsafe(done.set)


_waker = _Waker()


def _reset_waker() -> None:
    global _waker
    _waker = _Waker()


os.register_at_fork(after_in_child=_reset_waker)


async def _until_done(request: Request[Any]) -> None:
    """Wait with the warnings and timeout of `request.wait(None)`, but do not raise its fault."""
    with _waker.listening(request) as done:
        waited = 0.0
        while not request._notify(_waker.eventfd):
            next_check = request._check_timeout(waited)
            try:
                async with asyncio.timeout(None if next_check == math.inf else next_check - waited):
                    await done.wait()
            except TimeoutError:
                waited = next_check


def result_of(request: Request[Any]) -> Generator[Any, None, Any]:
    """The body of `Request.__await__`."""
    if not request._poll():
        yield from _until_done(request).__await__()
    return request.wait()
