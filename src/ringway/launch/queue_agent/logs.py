"""The log files in an agent's folder: plain text, one for each stream of each attempt.

A file is created with its first byte, so a silent task costs no file.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from ringway.launch.messages import STDOUT
from ringway.launch.queue_agent.messages import LOG_CHUNK, Attempt


class Log(Protocol):
    """Where an attempt's output goes."""

    error: str  # why some output was dropped; the job goes on regardless

    def write(self, stream: int, data: bytes) -> None: ...

    def close(self) -> None: ...


class LogFiles:
    """A `Log` that writes an attempt's files in a folder. It can be written again after `close`."""

    def __init__(self, folder: Path, attempt: Attempt) -> None:
        self.error = ""
        self._folder = folder
        self._attempt = attempt
        self._files: dict[int, int] = {}  # by stream

    def write(self, stream: int, data: bytes) -> None:
        try:
            while data:
                if stream not in self._files:
                    name = path(self._folder, self._attempt, stream)
                    name.parent.mkdir(parents=True, exist_ok=True)
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                    self._files[stream] = os.open(name, flags, 0o600)
                data = data[os.write(self._files[stream], data) :]
        except OSError as error:
            self.error = str(error.strerror)

    def close(self) -> None:
        while self._files:
            try:
                os.close(self._files.popitem()[1])
            except OSError as error:  # NFS reports a full disk only now
                self.error = str(error.strerror)


def with_log_error(reason: str, error: str) -> str:
    """Add to the reason for an attempt's end that its log has met this error."""
    lost = f"some of its output is lost: {error}"
    return f"{reason}; {lost}" if reason else lost


def path(folder: Path, attempt: Attempt, stream: int) -> Path:
    kind = "out" if stream == STDOUT else "err"
    return folder / f"logs/{attempt.job}/{attempt.task}.{attempt.number}.{kind}"


def read(folder: Path, attempt: Attempt, stream: int, offset: int = 0) -> bytes:
    """Return at most LOG_CHUNK bytes from `offset` on, or none if no more has been written yet."""
    try:
        with path(folder, attempt, stream).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(LOG_CHUNK)
    except FileNotFoundError:
        return b""


def remove(folder: Path, jobs: Iterable[int]) -> None:
    """Delete all logs of these jobs."""
    for job in jobs:
        shutil.rmtree(folder / f"logs/{job}", ignore_errors=True)
