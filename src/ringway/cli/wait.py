"""`ringway wait`."""

from typing import Annotated

import typer

from ringway.cli.output import print_stderr
from ringway.cli.queueing import (
    Ids,
    Json,
    connected,
    leaving_alone,
    named,
    print_jobs_json,
    tell_failures,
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
    json: Json = False,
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
            with leaving_alone(ids):
                ended = client.wait(*ids, timeout=seconds, all=everything)
        except DeadlineError as error:
            print_stderr(f"ringway: {error}")
            raise typer.Exit(_TIMED_OUT) from None
        if json:
            print_jobs_json(ended)
        raise typer.Exit(int(tell_failures(client, ended)))
