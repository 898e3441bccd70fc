"""What the server tells of a job that has not ended, and of itself."""

import os
from collections.abc import Iterable

from ringway.scheduler.backend_config import LOCAL, cluster_of
from ringway.scheduler.records import Amounts, ServerStatus, label, legible
from ringway.scheduler.server.jobs import JobEntry, JobTable
from ringway.scheduler.server.nodes import NodePool
from ringway.scheduler.state_dir import StateDir


def why(entry: JobEntry, task: int | None, pool: NodePool, problems: Iterable[str]) -> str:
    """Completes "job 17 ...". `problems` are those of the cluster as a whole."""
    runs = [run for number, run in entry.running.items() if task in (None, number)]
    if runs and (task is not None or not entry.waiting):
        if all(run.cancelling for run in runs):
            return "is being cancelled, and waits for its processes to end"
        parts = (pool.workers[part.worker] for part in runs[0].seating.parts)
        if trouble := [text for one in parts if not one.takes_work for text in one.problems()]:
            return f"was running, but {trouble[0]}"
        return "is running"
    if entry.awaited:
        names = [label(*ref) for ref in sorted(entry.awaited, key=lambda ref: ref[0])]
        more = f" and {len(names) - 10} more" * (len(names) > 10)
        return f"waits for job{'s' * (len(names) > 1)} {', '.join(names[:10])}{more} to succeed"
    lack = pool.lack(entry.id)
    causes = [lack if lack.startswith("needs") else f"waits: {lack}"]
    wants_cards = any("gpus" in variant for variant in entry.request.variants)
    for worker in pool.workers.values():
        if wants_cards or not (worker.ready and worker.takes_work):
            causes += worker.problems()
    reason = "; ".join([*causes, *problems])
    if entry.is_array and task is None:
        return f"has {len(runs)} running and {len(entry.waiting)} waiting; the next {reason}"
    return reason


def status(
    home: StateDir, started: float, ledger: JobTable, pool: NodePool, problems: Iterable[str]
) -> ServerStatus:
    """`problems` are those that are no single worker's."""
    from ringway.version import __version__

    engine = pool.engine
    workers = [pool.workers[name].status(engine.group_of(name)) for name in sorted(pool.workers)]
    present = [worker for worker in workers if worker.state != "lost" or worker.name == LOCAL]
    return ServerStatus(
        pid=os.getpid(),
        started=started,
        version=__version__,
        folder=legible(str(home.folder)),
        capacity=_total(worker.capacity for worker in present),
        free=_total(worker.free for worker in present),
        by_hand=pool.by_hand,
        waiting=sum(len(entry.waiting) for entry in ledger.entries.values()),
        running=sum(len(entry.running) for entry in ledger.entries.values()),
        problems=(*filter(None, problems), *(text for one in workers for text in one.problems)),
        engine=engine.name,
        cluster=cluster_of(engine.name, os.environ),
        workers=tuple(workers),
    )


def _total(parts: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = round(total.get(name, 0) + amount, 4)
    return total
