"""The workers and jobs that are replayed."""

from dataclasses import dataclass

from ringway.scheduler.policy import Request, Start

MAX_TASKS = 10_000_000
MAX_WORKERS = 100_000
LONGEST = 1e12  # seconds


@dataclass(frozen=True)
class Job:
    """`count` equal tasks. Times are in seconds."""

    request: Request
    count: int
    priority: int
    submit: float
    duration: float
    name: str


@dataclass(frozen=True)
class Workload:
    """The workers and their jobs, with notes on what the file left open."""

    workers: list[tuple[dict[str, float], str]]  # capacity and group; each is named by its index
    jobs: list[Job]
    running: tuple[tuple[Start, Job], ...] = ()  # the jobs that already run at time 0
    notes: tuple[str, ...] = ()
