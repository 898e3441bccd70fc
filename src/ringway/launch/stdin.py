"""Rank 0's standard input."""

import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STDIN = 0
_CHECK_INTERVAL = 0.1


@contextmanager
def rank_stdin(*, wanted: bool) -> Iterator[list[int]]:
    """The descriptor for rank 0 to read, in a list that is empty if there is none.

    As a rule it is our own, so that rank 0 takes only what it asks for, and a terminal remains one.
    But the kernel does not keep another session from reading our terminal while the shell has it.
    So a job that starts in the background reads a pipe, which we feed only in the foreground.
    """
    if not (wanted and _is_inherited(_STDIN)):
        yield []
    elif not _in_background():
        yield [_STDIN]
    else:
        reader, writer = os.pipe()
        done = threading.Event()
        threading.Thread(target=_feed, args=(writer, done), daemon=True).start()
        try:
            yield [reader]
        finally:
            done.set()
            os.close(reader)


def _feed(pipe: int, done: threading.Event) -> None:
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
    """False if it is closed, or if Python has since reused its number for something else."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:  # not our terminal, or no terminal
        return False
