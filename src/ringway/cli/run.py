"""`ringway run`."""

import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ringway.cli.output import refuse, tell
from ringway.launch import LaunchError, run_job

# Our options end at the script; all that follows is the script's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    context: typer.Context,
    n: Annotated[int, typer.Option("-n", "--ranks", metavar="N", help="The number of ranks.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCRIPT [ARGS]...",
            help="A Python script, a module after -m, or any program after --.",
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
    if module:
        _check_module(command[0])
        command = [sys.executable, "-m", *command]
    elif not after_dashes:
        _check_script(command[0])
        command = [sys.executable, *command]

    try:
        outcome = run_job(command, n, tag=tag, bind=bind)
    except (LaunchError, ValueError) as error:
        refuse(error)
    if outcome.summary:
        tell(outcome.summary)
    raise typer.Exit(outcome.exit_code)


def _check_module(name: str) -> None:
    # Only the top package: to look further, we would have to run its code.
    top = name.partition(".")[0]
    if name.endswith(".py") and Path(name).is_file():
        refuse(f"{name!r} is a file, not a module; leave out -m")
    if not top or not (PathFinder.find_spec(top, [""]) or find_spec(top)):
        refuse(f"there is no module {name!r}")


def _check_script(name: str) -> None:
    as_program = f"to run it as a program, write: ringway run -n N -- {name}"
    path = Path(name)
    try:
        if path.is_dir() and not (path / "__main__.py").exists():
            refuse(f"{name!r} is a folder, not a script")
        path.stat()
        if path.is_file() and _is_other_program(path):
            refuse(f"{name!r} is not a Python script; {as_program}")
    except FileNotFoundError:
        refuse(f"there is no script {name!r}" + (f"; {as_program}" if shutil.which(name) else ""))
    except OSError as error:
        refuse(f"cannot read {name!r}: {error.strerror}")


def _is_other_program(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(200)
    is_shell_script = first.startswith(b"#!") and first.rstrip().endswith(b"sh")
    return path.suffix != ".py" and (is_shell_script or first.startswith(b"\x7fELF"))
