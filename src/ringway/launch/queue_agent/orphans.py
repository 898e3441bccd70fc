"""Tells whether jobs have left processes behind.

What loses its parent becomes a child of a subreaper's main thread. So the agent does its work, and
starts its ranks, on a second thread. Then the main thread's children are just the orphans, and
one system call says that there are none.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from ringway import linux

_OF_THIS_THREAD = 0x20000000  # __WNOTHREAD
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT | _OF_THIS_THREAD


class OrphanReaper:
    def __init__(self) -> None:
        self._questions: SimpleQueue[bool] = SimpleQueue()
        self._answers: SimpleQueue[list[int]] = SimpleQueue()

    def run(self, work: Callable[[], None]) -> None:
        """On the main thread: have another do `work`, and answer it until that is done."""

        def worker() -> None:
            try:
                work()
            finally:
                self._questions.put(False)

        cpus = os.sched_getaffinity(0)
        thread = threading.Thread(target=worker, name="agent")
        thread.start()
        while self._questions.get():
            self._answers.put(_children())
        thread.join()
        os.sched_setaffinity(0, cpus)

    def orphans(self) -> list[int]:
        """From within `work`: those that have not been reaped, dead or alive."""
        # On this CPU, which we are about to leave, it need not wait for a job's time slice to end.
        with suppress(OSError, ValueError):
            os.sched_setaffinity(os.getpid(), [linux.current_cpu()])
        self._questions.put(True)
        return self._answers.get()


def _children() -> list[int]:
    if not _has_child(os.P_ALL, 0):
        return []
    names = os.listdir("/proc")  # noqa: PTH208
    return [pid for pid in map(int, filter(str.isdigit, names)) if _has_child(os.P_PID, pid)]


def _has_child(kind: int, pid: int) -> bool:
    try:
        os.waitid(kind, pid, _PEEK)
    except ChildProcessError:
        return False
    return True
