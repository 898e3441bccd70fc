"""Keeps a rank's children from inheriting that SIGUSR1 and SIGUSR2 are ignored.

The agent starts a Python rank with both ignored, which outlasts exec, as a handler does not.
The agent takes any handler for the program's own, so ours keeps a signal until that is set.
"""

import _thread
import contextlib
import os
import signal
import time

_PAUSE = 0.1  # seconds between looks for the program's handler

_held: set[int] = set()
os.register_at_fork(after_in_child=_held.clear)


def hold_instead_of_ignoring() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_IGN:
            with contextlib.suppress(ValueError):  # only the main thread may set a handler
                signal.signal(number, _hold)
                signal.siginterrupt(number, False)


def _hold(number: int, _frame: object) -> None:
    # The program's handler may call the one that it has replaced.
    if signal.getsignal(number) is _hold and number not in _held:
        _held.add(number)
        with contextlib.suppress(RuntimeError):  # the process is exiting
            _thread.start_new_thread(_deliver, (number,))  # `threading` takes locks


def _deliver(number: int) -> None:
    while (handler := signal.getsignal(number)) is _hold:
        time.sleep(_PAUSE)
    _held.discard(number)
    if callable(handler):
        os.kill(os.getpid(), number)
