"""`ringway cancel`: cancels queued jobs."""

from typing import Annotated

import typer

from ringway.cli.output import print_json
from ringway.cli.queueing import UNENDED, Ids, JsonOption, connected, count, named


def cancel(
    ids: Ids = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Cancel all jobs that have not yet ended.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Return only when their processes are gone.")] = True,
    json: JsonOption = False,
) -> None:
    """Cancel jobs, and with them those that wait for their success.

    A running job gets SIGTERM, and SIGKILL after its --grace. An ended job stays as it is.

    \b
    Examples:
      ringway cancel 17 18.3
      ringway cancel --all
    """
    with connected() as client:
        ids = named(ids, everything)
        if everything:
            ids = [job.label for job in client.jobs(states=UNENDED)]
        tasks = client.cancel(*ids, wait=wait)
    if json:
        print_json({"cancelled": tasks})
    else:
        print(f"cancelled {count(tasks, 'task')}" if tasks else "nothing was left to cancel")
