"""The entry point of the `ringway` command."""

import atexit
import gc
import signal
import sys
import warnings
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's, and exit with its code."""
    if arguments is None:
        arguments = sys.argv[1:]
        if arguments[:1] == ["run"]:  # block these until `run_job` can pass them on
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
        _reduce_garbage_collection()
    try:
        if arguments and arguments[0] == "run":
            from ringway.launch.boot import agent_in_advance

            with agent_in_advance():
                _dispatch(list(arguments))
        else:
            _dispatch(list(arguments))
    except KeyboardInterrupt:
        sys.exit(130)


def _reduce_garbage_collection() -> None:
    """Collect garbage rarely, and not at exit. A short command creates little but modules."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _dispatch(arguments: list[str]) -> None:
    from ringway.cli.output import show_warning  # late, so that a job's agent starts sooner

    warnings.showwarning = show_warning
    # The usual `run -n N TARGET` has no options to parse, so it skips typer. Loading typer, with
    # the pydantic that it imports, adds about half to the CPU time of a short job.
    match arguments:
        case ["run", "-n", n, *rest] if n.isdecimal():
            marker = rest.pop(0) if rest[:1] in (["-m"], ["--"]) else ""
            if rest and not rest[0].startswith("-"):
                from ringway.cli.target import run_target

                run_target(marker, rest, int(n))

    from ringway.cli.app import dispatch

    dispatch(arguments)
