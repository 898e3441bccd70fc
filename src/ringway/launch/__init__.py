"""Starting and supervising the processes of a job.

The process that calls `run_job` is the job's *owner*. It starts a *keeper*, which starts the ranks
and outlives the owner for as long as it takes to end them. `messages` has all that the two say to
each other.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringway.launch.job import LaunchError, Outcome, run_job

__all__ = ["LaunchError", "Outcome", "run_job"]


def __getattr__(name: str) -> object:
    # The keeper lives in this package too, and every job waits for its imports.
    if name in __all__:
        from ringway.launch import job

        return getattr(job, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
