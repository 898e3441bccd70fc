"""Between the ledger and the workers: starts what the policy picks, and books what has ended.

A start is committed before its agent hears of it, and an end before the agent may forget it.
So after a crash, the records and the agent's report together tell what became of every attempt.
"""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from ringway import settings
from ringway.launch.queue_agent import logs, messages
from ringway.launch.queue_agent.messages import Attached, Ended, Event, NodeResources
from ringway.scheduler.backend_config import LOCAL
from ringway.scheduler.policy import Place, Start
from ringway.scheduler.protocol import Ref, Submit
from ringway.scheduler.records import QueueError, RefusedError
from ringway.scheduler.server import gangs
from ringway.scheduler.server.jobs import CANCELLED, JobTable, RunningAttempt, request_of
from ringway.scheduler.server.node import Node
from ringway.scheduler.server.nodes import NodePool
from ringway.scheduler.server.store import Store

_JOB_ID = settings.QUEUED_VARIABLE.encode()
_TASK_ID = settings.TASK_VARIABLE.encode()
_ATTEMPT = settings.ATTEMPT_VARIABLE.encode()
_VARIANT = settings.VARIANT_VARIABLE.encode()

_MARGIN = 2.0  # seconds for an agent whose lease has run out to kill its jobs
_INTERRUPTED = "it was ended with its server"


class Dispatcher:
    def __init__(self, store: Store, pool: NodePool) -> None:
        """Go on from what is on record."""
        self.pool = pool
        self.ledger = JobTable(store, pool.policy)
        self._store = store
        self._workers = pool.workers
        self.ledger.load()
        for run in self.ledger.runs():
            pool.policy.resume(_start_of(run), run.entry.request)
            for part in run.seating.parts:
                pool.worker(part.worker).add(run)
            run.interrupted = run.seating.worker != LOCAL
        for worker in self._workers.values():
            if worker.carried:
                worker.loss = "was lost with the last server"
                self.lose(worker, time.monotonic() + pool.engine.lease)

    def submit(self, job: Submit, *, may_grow: bool) -> tuple[int, str]:
        """Its id, and why none of the workers can run it, if it is to wait for others."""
        self._store.commit()  # so that dependencies which have just ended are on record
        if (known := self._store.submitted_as(job.token)) is not None:
            return known, ""
        if not job.spec.variants or not all(v.get("cpus", 0) > 0 for v in job.spec.variants):
            raise RefusedError("every job needs some CPU")
        if (misfit := self.pool.misfit(request_of(job.spec))) and not may_grow:
            raise RefusedError(f"the job can never run: {misfit}")
        return self.ledger.submit(job), misfit

    def cancel(self, refs: Iterable[Ref]) -> int:
        count = 0
        for ref in refs:
            dropped, runs = self.ledger.cancel(ref)
            count += dropped + len(runs)
            for run in runs:
                self._order(run, messages.Cancel(run.attempt))  # its launch may be held too
        return count

    def interrupt(self) -> None:
        """End what runs on a cluster's nodes, and have it wait again."""
        for run in self.ledger.runs():
            if run.seating.worker != LOCAL:
                run.interrupted = True
                self._order(run, messages.Cancel(run.attempt))

    def cancel_unrecorded(self) -> None:
        """For when nothing can be committed. The job that is cancelled may be filling the disk."""
        for worker in self._workers.values():
            if worker.ready:
                runs = worker.runs.values()
                worker.line.send(*(messages.Cancel(run.attempt) for run in runs if run.cancelling))

    def round(self) -> None:
        self.pool.changed = False
        now = time.time()
        for start in self.pool.policy.round(now):
            entry, workers = self.ledger.entries[start.job], self._workers
            first, *others = [
                workers[place.node].seat(place, entry.request, start.variant)
                for place in start.places
            ]
            seating = replace(first, others=tuple(others)) if others else first
            run = self.ledger.start(entry, seating, now)
            for place in start.places:
                workers[place.node].add(run)
            try:
                self._launch(run)
            except QueueError as error:  # its record cannot be read
                self._vacate(run)
                self.ledger.end(run, Ended(run.attempt, "failed", None, str(error), now, now))

    def lose(self, worker: Node, expiry: float = 0.0) -> None:
        """Its agent has gone. The next one will tell what became of the runs.

        On a cluster's node they are lost, and have ended by the `expiry` of its lease.
        """
        worker.ready = False
        worker.early.clear()
        worker.programs.clear()
        if worker.carried:
            worker.fence = max(worker.fence, expiry + _MARGIN)
            self.pool.offer(worker)
            for run in worker.runs.values():
                if worker.name not in run.ends:
                    worker.leftovers.add(run.attempt)
                    self._order(run, messages.Abort(run.attempt))

    def do_chores(self) -> None:
        self.pool.shun_only_for(self.ledger.entries)
        for worker in list(self._workers.values()):
            for job in [job for job in worker.programs if job not in self.ledger.entries]:
                worker.programs.remove(job)
                worker.line.hold(messages.Forget(job))
            if worker.carried and not worker.line.is_open:
                self._write_off(worker)

    def _write_off(self, worker: Node) -> None:
        if time.monotonic() > worker.fence:
            for attempt in list(worker.leftovers):
                started, now = self._store.started(attempt), time.time()
                self._end(worker, Ended(attempt, "lost", None, "", started or now, now))
        if not worker.runs:
            self.pool.remove(worker)

    def _launch(self, run: RunningAttempt) -> None:
        entry, (job, task, number), parts = run.entry, run.attempt, run.seating.parts
        workers = [self._workers[part.worker] for part in parts]
        if lacking := [worker for worker in workers if job not in worker.programs]:
            program = self._store.program(job)
            for worker in lacking:
                worker.line.hold(worker.adapt(program))
                worker.programs.add(job)
        variables = {
            _JOB_ID: b"%d" % job,
            _ATTEMPT: b"%d" % number,
            _VARIANT: b"%d" % run.seating.variant,
        }
        if entry.is_array:
            variables[_TASK_ID] = b"%d" % task
        spans = gangs.spans(run, workers) if len(parts) > 1 else [None]
        for worker, part, span in zip(workers, parts, spans, strict=True):
            places = [
                messages.RankResources(seat.cpus, seat.gpus, len(seat.cpus)) for seat in part.seats
            ]
            launch = messages.Launch(
                run.attempt, places, variables, entry.time_limit, entry.grace, span
            )
            worker.line.hold(launch)

    def _order(self, run: RunningAttempt, order: messages.Command, but: Node | None = None) -> None:
        for part in run.seating.parts:
            if (worker := self._workers[part.worker]) is not but:
                worker.line.hold(order)

    def hear(self, worker: Node, news: Event) -> None:
        if isinstance(news, NodeResources):
            worker.machine, worker.ready = news, True
            self.pool.offer(worker)
            while worker.early:
                self.hear(worker, worker.early.pop(0))
        elif not worker.ready:
            worker.early.append(news)
        elif isinstance(news, Ended):
            self._end(worker, news)
        elif isinstance(news, messages.Abort | messages.Notify):
            if (run := worker.runs.get(news.attempt)) is not None:
                self._order(run, news, but=worker)
        elif isinstance(news, Attached):
            self._reconcile(worker, news)

    def _reconcile(self, worker: Node, report: Attached) -> None:
        known = [*report.running, *(end.attempt for end in report.ended)]
        self._store.ids_are_used_up_to(max((attempt.job for attempt in known), default=0))
        for end in report.ended:
            self._end(worker, end)
        running, now = set(report.running), time.time()
        for run in [] if worker.carried else list(worker.runs.values()):
            if run.attempt in running:
                if run.cancelling:
                    worker.line.hold(messages.Cancel(run.attempt))
            elif report.complete:
                self._vacate(run)
                self.ledger.take_back(run)
            else:
                reason = "it was lost, as when the machine restarts"
                self._end(worker, Ended(run.attempt, "lost", None, reason, now, now))

    def _end(self, worker: Node, end: Ended) -> None:
        worker.line.hold(messages.Acknowledge([end.attempt]))
        if (run := worker.runs.get(end.attempt)) is None or worker.name in run.ends:
            return  # it is being told again
        if worker.carried:
            end = worker.own(end)
            worker.leftovers.discard(end.attempt)
            if not (end.began or run.seating.others) and self._try_elsewhere(worker, run, end):
                return
        if run.seating.others:
            run.ends[worker.name] = end
            if len(run.ends) < len(run.seating.parts):
                if end.result != "succeeded":
                    self._order(run, messages.Abort(run.attempt), but=worker)
                return
            end = gangs.verdict(run.ends)
        is_cut_short = end.result in ("cancelled", "lost")
        if run.cancelling and is_cut_short:
            end = replace(end, result="cancelled", reason=CANCELLED)
        elif run.interrupted and is_cut_short:
            end = replace(end, result="lost", reason=_INTERRUPTED)
        if run.log_error:
            end = replace(end, reason=logs.with_log_error(end.reason, run.log_error))
        self._vacate(run)
        self.ledger.end(run, end)

    def _try_elsewhere(self, worker: Node, run: RunningAttempt, end: Ended) -> bool:
        """False if no other worker could run it."""
        entry = run.entry
        if (request := self.pool.shun(worker, entry.id, entry.request, end.reason)) is None:
            return False
        self._vacate(run)
        self.ledger.change_request(entry, request)
        self.ledger.take_back(run)
        return True

    def _vacate(self, run: RunningAttempt) -> None:
        self.pool.policy.finish(_start_of(run))
        self.pool.changed = True
        for part in run.seating.parts:
            worker = self._workers[part.worker]
            worker.remove(run)
            if not all(worker.is_usable(place) for seat in part.seats for place in seat.cards):
                self.pool.offer(worker)


def _start_of(run: RunningAttempt) -> Start:
    places = [Place(part.worker, len(part.seats), part.shares) for part in run.seating.parts]
    return Start(run.entry.id, run.seating.variant, tuple(places))
