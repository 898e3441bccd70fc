"""Times a round of the scheduling policy, in wall time."""

import random
import time
from collections import deque

from benchmarks import BenchmarkError
from benchmarks.results import Result, Row, Verdict
from ringway.scheduler.policy import Queue, Request, Start
from ringway.units import GiB

_WORKER = {"cpus": 64, "memory": 512 * GiB, "gpus": 8}
_MIXED = [
    Request(({"cpus": 1, "memory": 2 * GiB},)),
    Request(({"cpus": 4, "memory": 16 * GiB},)),
    Request(({"cpus": 12, "memory": 64 * GiB},)),
    Request(({"cpus": 2, "memory": 8 * GiB, "gpus": 0.5},)),
    Request(({"cpus": 6, "memory": 48 * GiB, "gpus": 1},)),
    Request(({"cpus": 6, "memory": 32 * GiB, "gpus": 1},), ranks=3),
    Request(({"cpus": 4, "memory": 32 * GiB, "gpus": 1},), ranks=4),
    Request(({"cpus": 24}, {"cpus": 4, "gpus": 1})),
]
_WIDE = [Request(({"cpus": 4, "gpus": 1},), ranks=20), Request(({},), nodes=4)]
_VARIED = [Request(({"cpus": 1 + n % 16, "memory": (1 + n) * GiB // 8},)) for n in range(1000)]


def loaded(workers: int, jobs: int, requests: list[Request]) -> Queue:
    """Return a queue whose jobs have three priorities, and came over the last ten minutes."""
    queue, choose = Queue(), random.Random(0)
    for worker in range(workers):
        queue.set_node(str(worker), _WORKER)
    for job in range(jobs):
        queue.add(job, choose.choice(requests), 600 * (job / jobs - 1), choose.randrange(3))
    return queue


def timed_rounds(queue: Queue, count: int) -> list[float]:
    """Time `count` rounds. Before each but the first, the oldest task ends."""
    running: deque[Start] = deque()
    times = []
    for _ in range(count):
        began = time.perf_counter()
        if running:
            queue.finish(running.popleft())
        running += queue.round(0)
        times.append(time.perf_counter() - began)
        if not running:
            raise BenchmarkError("nothing starts on idle workers")
    return times


def one_worker() -> Result:
    array = loaded(1, 0, [])
    array.add(0, _MIXED[0], 0, count=100_000)
    queues = {"an array of 100,000": array, "2,000 jobs of 8 shapes": loaded(1, 2000, _MIXED)}
    rows = [Row(label, {"ringway": timed_rounds(queue, 1000)}) for label, queue in queues.items()]
    worst = 1e3 * max(row.median("ringway") for row in rows)
    verdict = Verdict("ringway", "ms for the median round", worst, "under 1", worst < 1)
    return Result("A task ends, and a round on one worker", "µs", rows, ["ringway"], [], [verdict])


def cluster(count: int) -> Result:
    mixes = {"8 shapes": _MIXED, "and gangs that span": _MIXED + _WIDE, "1,000 shapes": _VARIED}
    rows = []
    for label, requests in mixes.items():
        runs = [timed_rounds(loaded(1000, 100_000, requests), 4) for _ in range(count)]
        rows.append(Row(f"{label}, idle cluster", {"ringway": [run[0] for run in runs]}))
        rows.append(Row(f"{label}, next rounds", {"ringway": [max(run[1:]) for run in runs]}))
    worst = max(row.median("ringway") for row in rows)
    verdict = Verdict("ringway", "seconds for the slowest", worst, "under 1", worst < 1)
    title = "A round with 1,000 workers and 100,000 waiting jobs"
    return Result(title, "ms", rows, ["ringway"], [], [verdict])
