"""`ringway wait`: waits for queued jobs to end."""

from typing import Annotated

import typer

from ringway.cli.output import print_stderr
from ringway.cli.queueing import (
    Ids,
    JsonOption,
    connected,
    interrupt_notice,
    named,
    print_failures,
    print_jobs_json,
)
from ringway.errors import DeadlineError
from ringway.units import parse_duration

_TIMED_OUT = 124  # as from timeout(1)


def wait(
    ids: Ids = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Wait for all jobs, and count the unreported failures.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after that long, with code 124.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Wait until the jobs have ended. The exit code is 0 if all succeeded, and otherwise 1.

    With --all, a job that had failed before counts too, unless a wait has reported it. Ctrl-C
    leaves the jobs alone.

    \b
    Examples:
      ringway wait 17 18 && echo both succeeded
      ringway wait --all --timeout 2h
    """
    with connected() as client:
        seconds = None if timeout is None else parse_duration(timeout)
        ids = named(ids, everything)
        try:
            with interrupt_notice(ids):
                ended = client.wait(*ids, timeout=seconds, all=everything)
        except DeadlineError as error:
            print_stderr(f"ringway: {error}")
            raise typer.Exit(_TIMED_OUT) from None
        if json:
            print_jobs_json(ended)
        raise typer.Exit(int(print_failures(client, ended)))
