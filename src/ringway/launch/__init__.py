"""Starts and supervises the processes of a job.

The process that calls `run_job` is the *launcher*. It starts an *agent*, which starts the ranks and
outlives the launcher for as long as it takes to end them. The launcher prints the ranks' output,
forwards signals and decides the exit code. `messages` defines all that passes between the two.
"""

from ringway import lazy

TYPE_CHECKING = False  # importing typing would delay the start of the agent

if TYPE_CHECKING:
    from ringway.launch.job import run_job
    from ringway.launch.outcome import LaunchError, Outcome

__all__ = ["LaunchError", "Outcome", "run_job"]

# These load on first use, because the agent imports this package too, and every job waits for that.
_HOMES = {"LaunchError": "outcome", "Outcome": "outcome", "run_job": "job"}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
