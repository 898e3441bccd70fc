"""The `ringway` command."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from ringway.cli.output import show_warning
from ringway.launch.boot import keeper_in_advance


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    warnings.showwarning = show_warning
    try:
        with keeper_in_advance() if arguments[:1] == ["run"] else nullcontext():
            _dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    # typer, with the pydantic that it loads, takes longer to import than a short job takes to run.
    # So the usual `run -n N TARGET`, which has nothing to parse, goes round it.
    match arguments:
        case ["run", "-n", n, *rest] if n.isdecimal():
            marker = rest.pop(0) if rest[:1] in (["-m"], ["--"]) else ""
            if rest and not rest[0].startswith("-"):
                from ringway.cli.target import run_target

                run_target(marker, rest, int(n))

    from ringway.cli.app import dispatch

    dispatch(arguments)
