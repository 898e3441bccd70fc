"""Carries what an attempt's ranks write to its log."""

import fcntl
import os
import time
from functools import partial

from ringway.control.loop import Loop, Timers
from ringway.launch.lines import PAUSE, Lines, Source
from ringway.launch.messages import STDERR, STDOUT
from ringway.launch.queue_agent.logs import Log

_CHUNK = 1 << 16


class Scribe:
    """A gang's lines are whole and tagged. A single rank's bytes are left as they are."""

    def __init__(self, loop: Loop, timers: Timers, log: Log, *, tag: bool) -> None:
        self.log = log
        self._loop = loop
        self._timers = timers
        self._lines = {STDOUT: Lines(), STDERR: Lines()} if tag else {}
        self._pipes: dict[int, tuple[int, Source | None]] = {}
        self._will_look = False

    def open(self, rank: int, stream: int) -> int:
        """The writing end of a new pipe, which the caller gives to the rank and then closes."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._pipes[reader] = stream, Source(b"[%d] " % rank) if self._lines else None
        self._loop.on_readable(reader, lambda: self._read(reader))
        return writer

    def listen(self, wanted: bool) -> None:
        """While it does not, ranks wait once their pipes are full."""
        for pipe in self._pipes:
            self._loop.on_readable(pipe, partial(self._read, pipe) if wanted else None)

    def close(self) -> None:
        """Take what is left. A process outside the job may hold a pipe, so wait for no end."""
        for pipe in list(self._pipes):
            self._read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
            if pipe in self._pipes:
                self._drop(pipe)
        for stream, lines in self._lines.items():
            self.log.write(stream, lines.finish(newline=True))
        self.log.close()

    def _read(self, pipe: int, most: int = _CHUNK) -> None:
        try:
            data = os.read(pipe, most)
        except BlockingIOError:
            return
        stream, source = self._pipes[pipe]
        if not data:
            self._drop(pipe)
        if source is None:
            self.log.write(stream, data)
        else:
            self._lines[stream].add(source, data, time.monotonic())
            self._take_lines()

    def _drop(self, pipe: int) -> None:
        del self._pipes[pipe]
        self._loop.on_readable(pipe, None)
        os.close(pipe)

    def _take_lines(self) -> None:
        for stream, lines in self._lines.items():
            self.log.write(stream, lines.take(time.monotonic()))
            if lines.has_waiting and not self._will_look:
                self._will_look = True
                self._timers.call_later(PAUSE, self._look_again)

    def _look_again(self) -> None:
        self._will_look = False
        self._take_lines()
