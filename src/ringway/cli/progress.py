"""Shows the progress of a long run on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ringway.cli.output import print_stderr

Report = Callable[[int, int], None]

# Seconds before the first report, and between two.
_ON_TERMINAL = (0.5, 0.1)
_IN_LOG = (3.0, 10.0)


@contextmanager
def progress(things: str) -> Iterator[Report]:
    """Yield a function that takes the number of `things` done and their total.

    It may be called at any rate. A terminal gets a bar that goes away at the end, and a log gets a
    line now and then. A short run prints nothing.
    """
    terminal = sys.stderr is not None and sys.stderr.isatty()
    first, between = _ON_TERMINAL if terminal else _IN_LOG
    due = time.monotonic() + first
    show: Report | None = None

    def log(done: int, total: int) -> None:
        print_stderr(f"ringway: {done:,} of {total:,} {things} done")

    def report(done: int, total: int) -> None:
        nonlocal due, show
        if (now := time.monotonic()) >= due:
            due = now + between
            show = show or (stack.enter_context(_bar(things)) if terminal else log)
            show(done, total)

    with ExitStack() as stack:
        yield report


@contextmanager
def _bar(things: str) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), things, TimeRemainingColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(things, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
