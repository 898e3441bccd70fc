"""Remembers which failures a `wait` has reported, so that a wait for all jobs counts each once.

Clients keep this in a file of their own, since a wait for ended jobs needs no server. It has a
line for each job or task: its label, and when it ended. The time keeps it apart from a job with the
same id in a database that was moved away.
"""

import fcntl
import sqlite3
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ringway.scheduler import queries
from ringway.scheduler.records import Job, State
from ringway.scheduler.state_dir import StateDir, explained

_FAILURES = (State.FAILED, State.TIMED_OUT)


def unreported_failures(state_dir: StateDir, database: sqlite3.Connection) -> list[Job]:
    """Return the jobs that have failed or timed out, and that no wait has reported.

    An array counts as reported if it was as a whole, or if each of its failed tasks was.
    """
    if not (failures := queries.find(database, states=_FAILURES)):
        return []
    with explained("cannot read the queue"):
        if not state_dir.reported.exists():
            return failures
        with _locked(state_dir) as file:
            known = set(file)

    def is_reported(job: Job) -> bool:
        if _line(job) in known:
            return True
        tasks = queries.find(database, [(job.id, None)], states=_FAILURES, tasks=True)
        return known.issuperset(map(_line, tasks))

    return [job for job in failures if not is_reported(job)]


def remember(state_dir: StateDir, ended: Iterable[Job]) -> None:
    """Record that the failures among `ended` have been reported."""
    if lines := [_line(job) for job in ended if job.state in _FAILURES]:
        try:
            with _locked(state_dir) as file:
                file.write(b"".join(lines))
        except OSError as error:
            text = f"cannot note that these failures have been reported: {error.strerror}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)


def forget(state_dir: StateDir, jobs: Collection[int]) -> None:
    """Drop the lines of pruned jobs. If that fails, they only take up room."""
    pruned = {b"%d" % job for job in jobs}
    with suppress(OSError), _locked(state_dir) as file:
        kept = [line for line in file if line.partition(b" ")[0].partition(b".")[0] not in pruned]
        file.truncate(0)
        file.write(b"".join(kept))


def _line(job: Job) -> bytes:
    return f"{job.label} {job.ended}\n".encode()


@contextmanager
def _locked(state_dir: StateDir) -> Iterator[BinaryIO]:
    with state_dir.reported.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            file.seek(0)
            yield file
            file.flush()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # another thread may have forked meanwhile
