"""Printing for the commands: errors, warnings, JSON and tables."""

import errno
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ringway.text import printable as printable

if TYPE_CHECKING:
    from rich.table import Table

USAGE_ERROR = 2
READER_GONE = 141  # what a shell gives for a program that SIGPIPE ended
_UNLIMITED = 1_000_000  # columns
_MOST_STYLED = 2000  # rows; rich needs about a second for each thousand


class Styled(NamedTuple):
    """A cell that a terminal shows in one of rich's styles, such as "bold red"."""

    text: str
    style: str


def print_stderr(message: str) -> None:
    """Print on stderr. Do nothing if its terminal or its pipe's reader has gone."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def complain(reason: object) -> None:
    """Print an error message, with all control characters but line ends escaped."""
    print_stderr(f"ringway: {_printable_lines(reason)}")


def refuse(reason: object) -> NoReturn:
    """Print an error message, and exit with the code for wrong usage."""
    complain(reason)
    sys.exit(USAGE_ERROR)


@contextmanager
def guarded_stdout() -> Iterator[None]:
    """Exit quietly if stdout's reader leaves, as `head` does, or with one line on a full disk."""
    try:
        try:
            yield
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except SystemExit as exit:
        # typer and rich make a broken pipe exit code 1, which has a meaning of its own here.
        if exit.code == 1 and isinstance(exit.__context__, BrokenPipeError):
            _exit_unflushed(READER_GONE)
        raise
    except BrokenPipeError:
        _exit_unflushed(READER_GONE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print_stderr(f"ringway: cannot write the output: {error.strerror}")
        _exit_unflushed(1)


def _exit_unflushed(code: int) -> NoReturn:
    """Exit and discard the unwritten output, which Python would retry and report as an error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    """Print a warning without our file and line, which mean nothing to users.

    This replaces `warnings.showwarning`.
    """
    print_stderr(f"warning: {_printable_lines(message)}")


def _printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def print_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=2, allow_nan=False))


def _cell(value: object) -> Styled:
    text, style = value if isinstance(value, Styled) else ("-" if value is None else value, "")
    return Styled(printable(text), style)


def make_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> "Table":
    """Return a rich table, also for `rich.live`. The columns named in `right` align right."""
    from rich.table import Table
    from rich.text import Text

    def cell(value: object) -> Text:
        return Text(*_cell(value))

    table = Table(box=None, pad_edge=False)
    for name in columns:
        table.add_column(cell(name), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    return table


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    wrap: bool = True,
) -> None:
    """Print cells as plain text, and None as "-". Nothing is ever cut off.

    With `wrap`, cells fold to fit a terminal. A pipe always gets one line for each row.
    """
    rows = list(rows)
    if not on_terminal() or len(rows) > _MOST_STYLED:
        print("\n".join(aligned([columns, *rows], [name in right for name in columns])))
        return

    from rich.console import Console

    console = Console(width=None if wrap else _UNLIMITED)
    with console.capture() as captured:
        console.print(make_table(columns, rows, right=right))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def aligned(rows: Sequence[Sequence[object]], right: Sequence[bool]) -> Iterator[str]:
    """Return a table's lines without rich, which is slow to import and slower to lay out."""
    columns = []
    for index, to_right in enumerate(right):
        texts = [_cell(row[index]).text if index < len(row) else "" for row in rows]
        widths = list(map(_width, texts))
        most = max(widths)
        gaps = (" " * (most - width) for width in widths)
        columns.append([g + t if to_right else t + g for g, t in zip(gaps, texts, strict=True)])
    return ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
