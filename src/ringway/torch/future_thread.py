"""The thread that completes futures. It starts with the first that has to wait, and runs callbacks.

The engine signals an eventfd when an operation ends, so the thread sleeps until then.
"""

import atexit
import os
import select
import threading
from collections.abc import Callable

# Given the eventfd to have signalled, it says in how many seconds to call again, or None for never.
Errand = Callable[[int], float | None]

_LONGEST_SLEEP = 3600.0  # seconds; poll() takes no infinity
_EXIT_PATIENCE = 5.0  # seconds, for a callback that is running


class _FutureThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ringway futures", daemon=True)
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC)
        self._errands: list[Errand] = []
        self._ending = False

    def add(self, errand: Errand) -> None:
        self._errands.append(errand)
        os.eventfd_write(self._eventfd, 1)

    def end(self) -> None:
        self._ending = True
        os.eventfd_write(self._eventfd, 1)
        self.join(_EXIT_PATIENCE)

    def run(self) -> None:
        bell = select.poll()
        bell.register(self._eventfd, select.POLLIN)
        while not self._ending:
            if bell.poll(1000 * self._run_errands()):
                os.eventfd_read(self._eventfd)

    def _run_errands(self) -> float:
        sleep = _LONGEST_SLEEP
        for errand in self._errands.copy():
            if (seconds := errand(self._eventfd)) is None:
                self._errands.remove(errand)
            else:
                sleep = min(sleep, seconds)
        return sleep


_lock = threading.Lock()
_watcher: _FutureThread | None = None


def watch(errand: Errand) -> None:
    global _watcher
    with _lock:
        if _watcher is None:
            started = _FutureThread()
            started.start()
            _watcher = started
        _watcher.add(errand)


def is_this_thread() -> bool:
    return threading.current_thread() is _watcher


@atexit.register  # before any job of the backend registers its own, so this runs after them
def _end() -> None:
    """Python would end a daemon thread by unwinding it, which aborts inside PyTorch's C++."""
    if _watcher is not None:
        _watcher.end()


def _forget() -> None:
    global _lock, _watcher
    _lock, _watcher = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)
