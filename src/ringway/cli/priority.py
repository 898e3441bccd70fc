"""`ringway priority`: changes the priority of a queued job."""

from typing import Annotated

import typer

from ringway.cli.queueing import connected

CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # or -5 would be an option


def priority(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job, or a whole array.")],
    priority: Annotated[int, typer.Argument(metavar="PRIORITY", help="Larger is more urgent.")],
) -> None:
    """Change the priority of a job that has not ended. No running job is stopped for it.

    \b
    Examples:
      ringway priority 17 100
      ringway priority 18 -5
    """
    with connected() as client:
        client.set_priority(id, priority)
