"""A small event loop with timers. Importing asyncio instead would slow every job's start."""

import os
import select
import signal
import time
from bisect import insort
from collections.abc import Callable, Iterable
from contextlib import suppress

from ringway import linux

Callback = Callable[[], object]

_LONGEST_WAIT = 3600.0  # seconds; `poll` cannot wait for months, and a time limit may be that long


class Loop:
    """Runs callbacks for file descriptors, signals, process exits and timers, on one thread."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._removed: set[int] = set()  # since the last poll
        self._timer_groups: list[Timers] = []
        self._timers = Timers(self)

    def on_readable(self, descriptor: int, callback: Callback | None) -> None:
        """Call back whenever the descriptor is readable. A callback of None stops that."""
        self._watch(self._readers, descriptor, callback)

    def on_writable(self, descriptor: int, callback: Callback | None) -> None:
        """Call back whenever the descriptor is writable. A callback of None stops that."""
        self._watch(self._writers, descriptor, callback)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], None]) -> None:
        """Handle these signals from the loop, so never in the middle of another callback."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # our parent may have blocked some

        def deliver() -> None:
            for number in os.read(reader, 4096):
                callback(number)

        self.on_readable(reader, deliver)

    def on_exit(self, pid: int, callback: Callback) -> None:
        """Call back when the process exits. This needs Linux 5.3, and does nothing on older ones.

        Watching the process's socket is not enough: a child that it has forked keeps that open.
        """

        def deliver() -> None:
            self.on_readable(process, None)
            os.close(process)
            callback()

        with suppress(OSError):
            process = linux.pidfd_open(pid)
            self.on_readable(process, deliver)

    def call_later(self, delay: float, callback: Callback) -> None:
        """Call back after `delay` seconds. Use `Timers` for calls that can be paused or dropped."""
        self._timers.call_later(delay, callback)

    def run_once(self, timeout: float | None = None) -> None:
        """Run the timers that are due, then wait for events and handle them. Call this in a loop.

        The wait ends after `timeout` seconds, or when the next timer is due. That timer runs in the
        next call, so whatever the caller does between calls, such as reaping children, comes first.
        Each `Timers` runs one callback per call, so that events are handled in between.
        """
        waits = [_LONGEST_WAIT if timeout is None else min(timeout, _LONGEST_WAIT)]
        for timers in list(self._timer_groups):
            if timers._due and timers._remaining() <= 0:
                timers._due.pop(0)[1]()
                waits.append(0)
        waits += [timers._remaining() for timers in self._timer_groups if timers._due]
        self._removed.clear()
        for descriptor, events in self._poll.poll(max(0, min(waits)) * 1000):
            if descriptor in self._removed:  # its number may already belong to another file
                continue
            # Errors and hang-ups go to both the reader and the writer.
            if events & ~select.POLLOUT and descriptor in self._readers:
                self._readers[descriptor]()
            if events & ~select.POLLIN and descriptor in self._writers:
                self._writers[descriptor]()

    def _watch(self, side: dict[int, Callback], descriptor: int, callback: Callback | None) -> None:
        if callback is not None:
            side[descriptor] = callback
        elif side.pop(descriptor, None) is None:
            return
        events = select.POLLIN if descriptor in self._readers else 0
        events |= select.POLLOUT if descriptor in self._writers else 0
        if events:
            self._poll.register(descriptor, events)
        else:
            self._poll.unregister(descriptor)
            self._removed.add(descriptor)


class Timers:
    """A group of timers on a loop, which are paused or dropped together.

    Each job has its own, so that its grace periods do not run out while it is suspended.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._due: list[tuple[float, Callback]] = []
        self._paused_at: float | None = None
        loop._timer_groups.append(self)

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    def call_later(self, delay: float, callback: Callback) -> None:
        """Call back after `delay` seconds, not counting the time that the group is paused."""
        now = self._paused_at or time.monotonic()
        insort(self._due, (now + delay, callback), key=lambda timer: timer[0])

    def pause(self) -> None:
        self._paused_at = self._paused_at or time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            pause = time.monotonic() - self._paused_at
            self._due = [(at + pause, callback) for at, callback in self._due]
            self._paused_at = None

    def close(self) -> None:
        """Drop all timers of the group, including any that are added later."""
        self._due.clear()
        with suppress(ValueError):
            self._loop._timer_groups.remove(self)

    def _remaining(self) -> float:
        return self._due[0][0] - time.monotonic() if self._due and not self.paused else float("inf")
