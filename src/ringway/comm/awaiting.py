"""Waiting for an operation under asyncio, with no thread and no polling."""

import asyncio
import math
import os
from weakref import WeakKeyDictionary

from ringway import _engine


class _Bell:
    """One eventfd for all that an event loop awaits. The engine signals it."""

    def __init__(self) -> None:
        self.eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.waiting: dict[_engine.Operation, set[asyncio.Event]] = {}
        asyncio.get_running_loop().add_reader(self.eventfd, self._rung)

    def _rung(self) -> None:
        os.eventfd_read(self.eventfd)
        for operation, events in self.waiting.items():
            if operation.poll():
                for event in events:
                    event.set()


_bells: WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell] = WeakKeyDictionary()


async def until_done(operation: _engine.Operation) -> None:
    """Like `operation.wait(None)`, with the same warnings and timeout, but raising no fault."""
    loop = asyncio.get_running_loop()
    bell = _bells.get(loop) or _bells.setdefault(loop, _Bell())
    done = asyncio.Event()
    bell.waiting.setdefault(operation, set()).add(done)
    try:
        waited = 0.0
        while not operation.notify(bell.eventfd):
            patience = operation.complain(waited)
            try:
                async with asyncio.timeout(None if patience == math.inf else patience - waited):
                    await done.wait()
            except TimeoutError:
                waited = patience
    finally:
        bell.waiting[operation].remove(done)
        if not bell.waiting[operation]:
            del bell.waiting[operation]
            operation.notify(-1)
        if not bell.waiting:
            del _bells[loop]
            loop.remove_reader(bell.eventfd)
            os.close(bell.eventfd)
