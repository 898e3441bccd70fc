"""Signal masks, which protect ringway's own processes from signals sent to a whole job."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def blocked(numbers: Iterable[int] = STOP_SIGNALS + USER_SIGNALS) -> Iterator[None]:
    """Block signals in this thread. A process that it starts meanwhile has them blocked too.

    In that process they stay pending until it unblocks them, as `Loop.on_signals` does.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
