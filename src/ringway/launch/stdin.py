"""Decides what rank 0 gets as its standard input."""

import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STDIN = 0
_CHECK_INTERVAL = 0.1


@contextmanager
def rank_stdin(*, wanted: bool) -> Iterator[list[int]]:
    """Yield the descriptor for rank 0 to read, in a list that is empty if there is none.

    Usually it is the launcher's own, so that rank 0 takes only what it reads, and a terminal is
    still a terminal. But the kernel does not keep another session from reading the terminal while
    the shell has it. So a job that starts in the background reads a pipe, to which the launcher
    copies input only while it is in the foreground.
    """
    if not (wanted and _is_inherited(_STDIN)):
        yield []
    elif not _in_background():
        yield [_STDIN]
    else:
        reader, writer = os.pipe()
        done = threading.Event()
        threading.Thread(target=_copy_in_foreground, args=(writer, done), daemon=True).start()
        try:
            yield [reader]
        finally:
            done.set()
            os.close(reader)


def _copy_in_foreground(pipe: int, done: threading.Event) -> None:
    with suppress(OSError), os.fdopen(pipe, "wb") as writer:
        while not done.is_set():
            typed, _, _ = select.select([_STDIN], [], [], _CHECK_INTERVAL)
            if _in_background():
                done.wait(_CHECK_INTERVAL)
            elif typed and not done.is_set():
                if not (data := os.read(_STDIN, 4096)):
                    return
                writer.write(data)
                writer.flush()


def _is_inherited(descriptor: int) -> bool:
    """Whether the descriptor is still the inherited one: neither closed, nor reused by Python."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:  # not our terminal, or no terminal
        return False
