"""A small event loop. asyncio would do, but importing it would slow every job's start."""

import os
import select
import signal
import socket
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ringway import linux
from ringway.control.framing import Message, encode

Callback = Callable[[], object]


class Loop:
    """Calls back when descriptors are ready. A callback of None stops the watch."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}

    def on_readable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._readers, descriptor, callback)

    def on_writable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._writers, descriptor, callback)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], None]) -> None:
        """Call back from the loop, and so never in the middle of another callback."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the owner's thread may have blocked some

        def deliver() -> None:
            for number in os.read(reader, 4096):
                callback(number)

        self.on_readable(reader, deliver)

    def on_exit(self, pid: int, callback: Callback) -> None:
        """Call back once that process has ended, but not before Linux 5.3.

        The end of its socket does not always tell: a child that it has forked keeps that open.
        """

        def deliver() -> None:
            self.on_readable(process, None)
            os.close(process)
            callback()

        with suppress(OSError):
            process = linux.pidfd_open(pid)
            self.on_readable(process, deliver)

    def turn(self, timeout: float | None = None) -> None:
        """Wait until something is ready, or for `timeout` seconds, and handle it."""
        milliseconds = None if timeout is None else max(0, timeout) * 1000
        for descriptor, events in self._poll.poll(milliseconds):
            # Errors and hang-ups go to both sides.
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


class SendBuffer:
    """Sends to a `Channel` without ever waiting. Messages are dropped once the reader has gone."""

    def __init__(self, loop: Loop, sock: socket.socket, on_sent: Callback = lambda: None) -> None:
        self._loop = loop
        self._socket = sock
        self._on_sent = on_sent
        self._unsent = bytearray()
        self._descriptors: list[int] = []

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """The descriptors must stay open. They arrive with the message, or before it."""
        self._descriptors += descriptors
        self._unsent += encode(message)
        self._loop.on_writable(self._socket.fileno(), self.flush)

    def close(self) -> None:
        self._loop.on_writable(self._socket.fileno(), None)
        self._socket.close()

    def flush(self) -> None:
        """Send what can be sent now. Otherwise the loop's next turn does."""
        if not self._unsent:
            return
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", self._descriptors))
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            sent = self._socket.sendmsg([self._unsent], [rights] if rights[2] else [], flags)
        except BlockingIOError:
            return
        except OSError as error:  # TCP has more ways to say that the reader has gone
            if self._socket.family == socket.AF_UNIX and not isinstance(error, ConnectionError):
                raise
            sent = len(self._unsent)
        self._descriptors.clear()
        del self._unsent[:sent]
        if not self._unsent:
            self._loop.on_writable(self._socket.fileno(), None)
        self._on_sent()
