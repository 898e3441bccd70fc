"""Replays jobs through the scheduler's own policy, in virtual time."""

from ringway.simulate.queue.reading import read_workload
from ringway.simulate.queue.replaying import Outcome, replay
from ringway.simulate.queue.workload import Workload

__all__ = ["Outcome", "Workload", "read_workload", "replay"]
