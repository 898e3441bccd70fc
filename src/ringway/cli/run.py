"""`ringway run`."""

from typing import Annotated

import typer

from ringway.cli.output import refuse
from ringway.cli.target import run_target

# Our options end at the script; all that follows is the script's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    context: typer.Context,
    n: Annotated[int, typer.Option("-n", "--ranks", metavar="N", help="The number of ranks.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="COMMAND",
            help="A Python script, a module after -m or a program after --, and its arguments.",
            show_default=False,
        ),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    tag: Annotated[bool, typer.Option(help="Start each line of output with its rank.")] = True,
    bind: Annotated[
        bool, typer.Option(help="Give each rank cores of its own, if there are enough.")
    ] = True,
) -> None:
    """Run a script, module or program as a job of N ranks on this machine.

    If a rank fails, the others are ended, the first cause is shown last, and its exit code is
    ringway's. Standard input goes to rank 0.

    \b
    Examples:
      ringway run -n 4 train.py --epochs 10
      ringway run -n 4 -m package.train --epochs 10
      ringway run -n 2 -- ./solver input.dat
    """
    if not command:
        refuse("nothing to run; give a script, -m and a module, or -- and a program")
    after_dashes = context.obj["arguments"][-len(command) - 1] == "--"  # the parser drops them
    run_target("-m" if module else "--" if after_dashes else "", command, n, tag=tag, bind=bind)
