"""Forwards the launcher's standard input to rank 0 on another machine."""

import os
from collections.abc import Callable
from contextlib import suppress

from ringway.control.loop import Loop
from ringway.launch.multinode.messages import Input, InputAck

_CHUNK = 1 << 16


class StdinSender:
    """The coordinator's end. It reads and sends one chunk after each `want(True)`."""

    def __init__(self, loop: Loop, source: int, send: Callable[[Input], None]) -> None:
        self._loop = loop
        self._source = source
        self._send = send
        self._wanted = False
        self._paused = False
        if os.isatty(source):
            # The shell may take a line between our poll and our read, which must then not wait.
            with suppress(OSError):
                flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
                self._source = os.open(os.ttyname(source), flags)

    def want(self, wanted: bool) -> None:
        self._wanted = wanted
        reading = wanted and not self._paused
        self._loop.on_readable(self._source, self._read if reading else None)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.want(self._wanted)

    def _read(self) -> None:
        try:
            data = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return
        except OSError:  # as when the terminal has hung up
            data = b""
        self.want(False)
        self._send(Input(data))


class StdinReceiver:
    """The agent's end: a pipe whose `reader` stays open for rank 0 and its replacements."""

    def __init__(self, loop: Loop, send: Callable[[InputAck], None]) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._loop = loop
        self._send = send
        self._rest = b""

    def write(self, data: bytes) -> None:
        """Write a chunk without blocking, and then acknowledge it. No data closes the pipe."""
        if data:
            self._rest = data
            self._loop.on_writable(self._writer, self._flush)
        else:
            os.close(self._writer)

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            self._rest = self._rest[os.write(self._writer, self._rest) :]
        if not self._rest:
            self._loop.on_writable(self._writer, None)
            self._send(InputAck())
