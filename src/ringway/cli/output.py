"""How the commands print."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import typer

USAGE_ERROR = 2


def tell(message: str) -> None:
    """Print on stderr, if there still is one: the terminal may have gone, or the pipe's reader."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def refuse(reason: object) -> NoReturn:
    """End the command because it was used wrongly."""
    tell(f"ringway: {reason}")
    raise typer.Exit(USAGE_ERROR)


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    """For `warnings.showwarning`. Our own file and line would mean nothing to the user."""
    tell(f"warning: {message}")


def print_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    # The first column names the row, so it is the last that should be broken.
    columns = [
        Column(heading, overflow="fold", no_wrap=index == 0)
        for index, heading in enumerate(headings)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # In a pipe, a row stays on one line, for grep.
    width = None if sys.stdout.isatty() else 1000
    Console(width=width, markup=False, highlight=False).print(table)
