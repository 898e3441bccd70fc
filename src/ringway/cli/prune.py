"""`ringway prune`: deletes the records and logs of ended jobs."""

from typing import Annotated

import typer

from ringway.cli.output import print_json, refuse
from ringway.cli.queueing import Ids, JsonOption, connected, count, split


def prune(
    ids: Ids = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Those that ended that long ago, such as 7d.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that have ended.")] = False,
    json: JsonOption = False,
) -> None:
    """Forget ended jobs, and delete their logs. Their ids are never used again.

    \b
    Examples:
      ringway prune --older-than 7d
      ringway prune 17 18
    """
    if everything == (bool(ids) or older_than is not None):
        refuse("say which jobs to forget: either --all, or their ids or --older-than")
    with connected() as client:
        jobs = client.prune(*split(ids), older_than=older_than, all=not ids)
    if json:
        print_json({"pruned": jobs})
    else:
        print(f"pruned {count(jobs, 'job')}")
