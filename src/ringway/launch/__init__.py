"""Starting and supervising the processes of a job.

The process that calls `run_job` is the job's *owner*. It starts an *agent*, which starts the ranks
and outlives the owner for as long as it takes to end them. `messages` has all that the two say to
each other.
"""

from typing import TYPE_CHECKING

from ringway import lazy

if TYPE_CHECKING:
    from ringway.launch.job import run_job
    from ringway.launch.outcome import LaunchError, Outcome

__all__ = ["LaunchError", "Outcome", "run_job"]

# The agent lives in this package too, and every job waits for its imports.
_HOMES = {"LaunchError": "outcome", "Outcome": "outcome", "run_job": "job"}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
