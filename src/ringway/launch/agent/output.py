"""Reads the ranks' standard output and error from pipes, with back-pressure."""

import fcntl
import os
import select
from collections.abc import Callable

from ringway.control.loop import Loop
from ringway.launch.messages import AGENT, STDERR, Output

_CHUNK = 1 << 16
_MAX_BACKLOG = 1 << 18  # bytes; beyond it the pipes are left to fill up, so the ranks block


class OutputPipes:
    """Watches the output pipes of all of an agent's jobs, unless too much output is unsent.

    The loop sees the pipes as one epoll descriptor, so they pause and resume together.
    """

    def __init__(self, loop: Loop, backlog: Callable[[], int]) -> None:
        self._loop = loop
        self._backlog = backlog
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[int], None]] = {}
        self._reading = False

    @property
    def has_room(self) -> bool:
        return self._backlog() < _MAX_BACKLOG

    def add(self, pipe: int, read: Callable[[int], None]) -> None:
        self._epoll.register(pipe, select.EPOLLIN)
        self._readers[pipe] = read

    def remove(self, pipe: int) -> None:
        self._epoll.unregister(pipe)
        del self._readers[pipe]

    def read_ready(self) -> None:
        """Read once from each pipe that has data or has ended."""
        for pipe, _ in self._epoll.poll(0):
            self._readers[pipe](pipe)

    def throttle(self) -> None:
        """Pause or resume reading, according to the backlog. Call it after each loop turn."""
        if self._reading != self.has_room:
            self._reading = not self._reading
            self._loop.on_readable(self._epoll.fileno(), self.read_ready if self._reading else None)


class OutputReader:
    """Reads what one job's ranks write, and passes it to `send`."""

    def __init__(self, pipes: OutputPipes, send: Callable[[Output], None]) -> None:
        self.send = send
        self._pipes = pipes
        self._sources: dict[int, tuple[int, int, int]] = {}  # by pipe: rank, incarnation, stream

    @property
    def has_room(self) -> bool:
        """Whether the receiver is keeping up."""
        return self._pipes.has_room

    def open(self, rank: int, incarnation: int, stream: int) -> int:
        """Return the writing end of a new pipe. The caller gives it to the rank, and closes it."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._sources[reader] = (rank, incarnation, stream)
        self._pipes.add(reader, self._read)
        return writer

    def print(self, line: str) -> None:
        """Print a line of the agent's own on standard error, after what the ranks have written."""
        self._pipes.read_ready()
        self.send(Output(AGENT, STDERR, f"{line}\n".encode(errors="replace")))

    def drain(self) -> None:
        """Read what is left in the pipes, and close them.

        This does not wait for their ends, since a process outside the job may hold one open.
        """
        for pipe in list(self._sources):
            self._read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
            if pipe in self._sources:
                self._deliver(pipe, b"")

    def _read(self, pipe: int, size: int = _CHUNK) -> None:
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return
        for start in range(0, len(data) or 1, _CHUNK):  # a large pipe may not fit in one message
            self._deliver(pipe, data[start : start + _CHUNK])

    def _deliver(self, pipe: int, data: bytes) -> None:
        """Send the data. Empty data ends the stream, and closes the pipe."""
        rank, incarnation, stream = self._sources[pipe]
        self.send(Output(rank, stream, data, incarnation))
        if not data:
            del self._sources[pipe]
            self._pipes.remove(pipe)
            os.close(pipe)
