"""Keeps a rank's children from inheriting that SIGUSR1 and SIGUSR2 are ignored.

The agent starts a Python rank with both signals ignored. That survives exec, and a handler does
not, so this module installs a handler. The agent takes any handler to be the program's own and
sends the signal, so this one holds the signal until the program has installed its own.
"""

import _thread
import contextlib
import os
import signal
import time

_POLL_INTERVAL = 0.1  # seconds between checks for the program's handler

_held: set[int] = set()
os.register_at_fork(after_in_child=_held.clear)


def hold_instead_of_ignoring() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_IGN:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(number, _hold)
                signal.siginterrupt(number, False)


def _hold(number: int, _frame: object) -> None:
    # The program's handler may call the one that it has replaced.
    if signal.getsignal(number) is _hold and number not in _held:
        _held.add(number)
        with contextlib.suppress(RuntimeError):  # The process is exiting.
            _thread.start_new_thread(_deliver, (number,))  # `threading` would take locks.


def _deliver(number: int) -> None:
    """Send the signal again once the program has installed a handler."""
    while (handler := signal.getsignal(number)) is _hold:
        time.sleep(_POLL_INTERVAL)
    _held.discard(number)
    if callable(handler):
        os.kill(os.getpid(), number)
