"""`ringway why`: explains the state of a queued job."""

from ringway.cli.output import print_json
from ringway.cli.queueing import JsonOption, OneId, connected
from ringway.text import printable


def why(id: OneId, json: JsonOption = False) -> None:
    """Say what a job waits for, or else what became of it.

    \b
    Example:
      ringway why 17
    """
    with connected() as client:
        job, reason = client.job(id), client.why(id)
    if json:
        print_json({"id": job.id, "task": job.task, "state": job.state, "reason": reason})
    else:
        print(printable(f"job {job.label} {reason}"))
