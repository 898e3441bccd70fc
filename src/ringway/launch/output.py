"""Writes the ranks' output to the launcher's `sys.stdout` and `sys.stderr`.

The writing has a thread of its own, because a write may block for ever, and the launcher must still
be able to end the job.
"""

import codecs
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from ringway.control.framing import Channel
from ringway.control.messages import ProcessKey
from ringway.launch.lines import PAUSE, Lines, Source
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS
from ringway.launch.messages import AGENT, STDERR, STDOUT, Output

TAIL_LINES = 30
_TAIL_BYTES = 8192
_TRACEBACK = b"Traceback (most recent call last):"


class Destination:
    """One of the launcher's output streams, and the lines that wait to be written to it."""

    def __init__(self, stream: TextIO | None) -> None:
        self.lines = Lines()
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A notebook's stream has a descriptor too, but that one does not lead to the notebook.
        self._descriptor: int | None = None
        is_original = stream in (sys.__stdout__, sys.__stderr__)
        if is_original and stream is not None:
            with suppress(OSError, ValueError):
                self._descriptor = stream.fileno()
                stream.flush()

    def is_same_file(self, other: "Destination") -> bool:
        if self._descriptor is None or other._descriptor is None:
            return self._stream is other._stream
        return os.path.sameopenfile(self._descriptor, other._descriptor)

    def write(self, data: bytes) -> None:
        if self._descriptor is not None:
            # Bypass Python's buffer: a thread that blocks holding its lock would hang the exit.
            _write_all(self._descriptor, data)
        elif self._stream is not None and data:
            self._stream.write(self._decoder.decode(data))
            self._stream.flush()

    def discard(self) -> None:
        """Drop all later output."""
        self._stream = self._descriptor = None


class Tails:
    """Keeps the end of each rank's stderr, for the summary of a failed job to quote."""

    def __init__(self) -> None:
        self._stderr: dict[ProcessKey, bytes] = {}
        self._last_writer: tuple[ProcessKey, int] | None = None
        self._run_length = 0  # the bytes that it has written since anybody else did

    def add(self, output: Output) -> None:
        if not output.data:
            return
        who = (output.rank, output.incarnation)
        if self._last_writer != (who, output.stream):
            self._last_writer, self._run_length = (who, output.stream), 0
        self._run_length += len(output.data)
        if output.stream == STDERR:
            kept = self._stderr.get(who, b"")
            self._stderr[who] = (kept + output.data)[-_TAIL_BYTES:]

    def to_quote(self, rank: int, incarnation: int = 0) -> list[str]:
        """Return the last lines of a rank's stderr, unless the user has just seen them."""
        tail = b"\n".join(
            self._stderr.get((rank, incarnation), b"").split(b"\n")[-TAIL_LINES - 1 :]
        )
        tail = tail[max(0, tail.find(_TRACEBACK)) :]
        if self._last_writer == ((rank, incarnation), STDERR) and self._run_length >= len(tail):
            return []
        text = tail.decode(errors="replace").rstrip()
        # Keep only the last state of a progress bar.
        return [line.rstrip().rpartition("\r")[2] for line in text.split("\n")] if text else []


class Printer:
    """Prints what arrives at `sock` until it ends. If a write fails, it calls `on_error`."""

    def __init__(self, sock: socket.socket, *, tag: bool, on_error: Callable[[], None]) -> None:
        self.tails = Tails()
        self.error: Exception | None = None
        self._channel: Channel[Output] = Channel(sock, Output)
        self._tag = tag
        self._on_error = on_error
        self._sources: dict[tuple[int, int, int], Source] = {}
        out, err = Destination(sys.stdout), Destination(sys.stderr)
        self._destinations = {STDOUT: out, STDERR: out if out.is_same_file(err) else err}
        self._time_writing = 0.0
        self._thread = threading.Thread(target=self._run, name="ringway-output", daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether all output has been written."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def end_line(self) -> None:
        """Make the next text on stderr start a line. Call this only after `wait` has succeeded."""
        destination = self._destinations[STDERR]
        self._write(destination, destination.lines.finish(newline=True))

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS + USER_SIGNALS)
        destinations = dict.fromkeys(self._destinations.values())
        with self._channel, suppress(EOFError):
            while True:
                waiting = any(destination.lines.has_waiting for destination in destinations)
                self._receive(PAUSE / 2 if waiting else None)
                for destination in destinations:
                    self._write(destination, destination.lines.take(self._now()))
        for destination in destinations:
            self._write(destination, destination.lines.finish(newline=self._tag))

    def _receive(self, timeout: float | None) -> None:
        if not _is_ready(self._channel.fileno(), select.POLLIN, timeout):
            return
        for output in self._channel.receive_ready():
            key = (output.rank, output.incarnation, output.stream)
            if key not in self._sources:
                tagged = self._tag and output.rank != AGENT
                self._sources[key] = Source(b"[%d] " % output.rank if tagged else b"")
            lines = self._destinations[output.stream].lines
            lines.add(self._sources[key], output.data, self._now())
            self.tails.add(output)

    def _write(self, destination: Destination, data: bytes) -> None:
        began = time.monotonic()
        try:
            destination.write(data)
        except Exception as error:  # the caller may have replaced the stream with anything
            destination.discard()
            self.error = self.error or error
            self._on_error()
        self._time_writing += time.monotonic() - began

    def _now(self) -> float:
        """Read a clock that pauses during writes: a slow reader is no reason to break lines."""
        return time.monotonic() - self._time_writing


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program has made the shared file non-blocking
            _is_ready(descriptor, select.POLLOUT, None)


def _is_ready(descriptor: int, event: int, timeout: float | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(None if timeout is None else timeout * 1000))
