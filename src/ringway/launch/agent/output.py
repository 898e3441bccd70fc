"""Carries what the ranks write to the owner."""

import fcntl
import os
import select
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from ringway.control.loop import Callback, Loop
from ringway.launch.messages import AGENT, STDERR, Output

_CHUNK = 1 << 16
_MAX_BACKLOG = 1 << 18  # beyond it the pipes are left to fill up, which makes the ranks wait


class Sink(Protocol):
    @property
    def backlog(self) -> int: ...
    def send(self, output: Output, /) -> None: ...


class OutputReader:
    def __init__(self, loop: Loop, connect: Callable[[Callback], Sink]) -> None:
        """`connect` gives the way to the owner, which calls back when its backlog has shrunk."""
        self._loop = loop
        self._outbox = connect(self._throttle)
        self._sources: dict[int, tuple[int, int, int]] = {}  # by pipe: rank, life and stream
        # The loop sees all pipes as this one descriptor, so they pause and resume together.
        self._pipes = select.epoll()
        self._throttle()

    @property
    def backlog(self) -> int:
        return self._outbox.backlog

    @property
    def has_room(self) -> bool:
        return self.backlog < _MAX_BACKLOG

    def open(self, rank: int, incarnation: int, stream: int) -> int:
        """The writing end of a new pipe, which the caller gives to the rank and then closes."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._sources[reader] = (rank, incarnation, stream)
        self._pipes.register(reader, select.EPOLLIN)
        return writer

    def print(self, line: str) -> None:
        """A line of the agent's own on stderr, after what the ranks have written."""
        self._read_ready()
        self._outbox.send(Output(AGENT, STDERR, f"{line}\n".encode(errors="replace")))

    def send(self, output: Output) -> None:
        """What another agent's relay has sent."""
        self._outbox.send(output)

    def drain(self) -> None:
        """Take what is left. A process outside the job may hold a pipe, so wait for no end."""
        self._read_ready()
        for pipe in list(self._sources):
            for _ in range(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // _CHUNK + 1):
                if pipe in self._sources:
                    self._read(pipe)
        for pipe in list(self._sources):
            self._close(pipe)

    def _read_ready(self) -> None:
        for pipe, _ in self._pipes.poll(0):
            self._read(pipe)
        self._throttle()

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, _CHUNK):
                self._send(pipe, data)
            else:
                self._close(pipe)

    def _send(self, pipe: int, data: bytes) -> None:
        rank, incarnation, stream = self._sources[pipe]
        self._outbox.send(Output(rank, stream, data, incarnation))

    def _close(self, pipe: int) -> None:
        self._send(pipe, b"")
        del self._sources[pipe]
        self._pipes.unregister(pipe)
        os.close(pipe)

    def _throttle(self) -> None:
        self._loop.on_readable(self._pipes.fileno(), self._read_ready if self.has_room else None)
