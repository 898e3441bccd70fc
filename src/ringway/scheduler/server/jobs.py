"""The jobs that have not ended, and the rules by which their tasks change state.

Each change goes to the store, and the tasks that are free to start go to the policy.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

from ringway import log
from ringway.launch.grace import GRACE
from ringway.launch.queue_agent.messages import Attempt, Ended
from ringway.scheduler.database import Allocation
from ringway.scheduler.policy import Queue, Request
from ringway.scheduler.protocol import Ref, Spec, Submit
from ringway.scheduler.records import RefusedError, State, label
from ringway.scheduler.server.store import Store

Watcher = Callable[[Ref, State], None]

CANCELLED = "it was cancelled on request"
_BEST_TO_WORST = (State.SUCCEEDED, State.CANCELLED, State.TIMED_OUT, State.FAILED)
_RESULTS = {state.value: state for state in _BEST_TO_WORST}
_OUTCOMES = {State.CANCELLED: "was cancelled", State.TIMED_OUT: "timed out", State.FAILED: "failed"}


@dataclass(slots=True, eq=False)
class JobEntry:
    """A job that has not ended.

    Its command and environment stay in the database, since 100,000 jobs may be waiting.
    """

    id: int
    request: Request
    priority: int
    retries: int
    time_limit: float | None
    grace: float
    is_array: bool
    # The attempts that each waiting task has had. The last is next, since that one pops cheaply.
    waiting: dict[int, int] = field(default_factory=dict)
    running: dict[int, "RunningAttempt"] = field(default_factory=dict)
    awaited: set[Ref] | None = None  # the dependencies that have not ended
    started: bool = False
    worst: State = State.SUCCEEDED  # of the tasks that have ended


@dataclass(slots=True, eq=False)
class RunningAttempt:
    """One run of a task, from its start until all its nodes have reported its end."""

    entry: JobEntry
    attempt: Attempt
    allocation: Allocation
    cancelling: bool = False
    interrupted: bool = False  # it ends because its server does, and is to run again
    log_error: str = ""
    # Only an attempt on several nodes uses these:
    ends: dict[str, Ended] = field(default_factory=dict)  # by node, of the parts that have ended
    port: int = 0  # for MASTER_PORT

    def __str__(self) -> str:
        job, task, number = self.attempt
        return f"job {label(job, task if self.entry.is_array else None)} attempt {number}"


def request_of(spec: Spec) -> Request:
    variants = tuple(tuple(variant.items()) for variant in spec.variants)
    return _shared_request(variants, spec.ranks, spec.nodes or 1, spec.group)


@lru_cache(maxsize=1024)
def _shared_request(
    variants: tuple[tuple[tuple[str, float], ...], ...], ranks: int, nodes: int, group: str | None
) -> Request:
    return Request(tuple(map(dict, variants)), ranks, nodes, group)


class JobTable:
    """The jobs that have not ended, with their dependencies and retries."""

    def __init__(self, store: Store, policy: Queue) -> None:
        self.entries: dict[int, JobEntry] = {}
        self._store = store
        self._policy = policy
        self._watchers: dict[int, dict[int | None, list[Watcher]]] = {}
        self._unnotified: deque[tuple[Ref, State]] = deque()

    def load(self) -> None:
        """Load the unfinished jobs. A job's dependencies are older, and so are loaded before it."""
        for job in self._store.unfinished():
            entry = self._enter(job.id, job.spec, job.priority, job.is_array)
            entry.started = job.started
            for task, state, attempts, cancelling, allocation in job.tasks:
                if allocation is not None:
                    attempt = Attempt(job.id, task, attempts)
                    entry.running[task] = RunningAttempt(entry, attempt, allocation, cancelling)
                elif state is State.WAITING:
                    entry.waiting[task] = attempts
                else:
                    entry.worst = max(entry.worst, state, key=_BEST_TO_WORST.index)
            self._admit(entry, job.spec.after, job.submitted)

    def runs(self) -> Iterator[RunningAttempt]:
        return (run for entry in self.entries.values() for run in entry.running.values())

    def is_open(self, ref: Ref) -> bool:
        """Return whether the job or task exists and has not ended."""
        job, task = ref
        if (entry := self.entries.get(job)) is None:
            return False
        return task is None or (entry.is_array and (task in entry.waiting or task in entry.running))

    def watch(self, ref: Ref, watcher: Watcher) -> None:
        """Call back when this open job or task ends."""
        self._watchers.setdefault(ref[0], {}).setdefault(ref[1], []).append(watcher)

    def unwatch(self, ref: Ref, watcher: Watcher) -> None:
        if watcher in (watchers := self._watchers.get(ref[0], {}).get(ref[1], [])):
            watchers.remove(watcher)

    def submit(self, job: Submit) -> int:
        for ref in job.spec.after:
            if not self.is_open(ref):
                try:
                    self._store.state_of(ref)
                except RefusedError as error:
                    raise RefusedError(f"unknown dependency: {error}") from None
        now = time.time()
        id = self._store.insert(job, now)
        entry = self._enter(id, job.spec, job.priority, bool(job.array))
        entry.waiting = dict.fromkeys(reversed(job.array or [0]), 0)
        self._admit(entry, job.spec.after, now)
        return id

    def set_priority(self, job: int, priority: int) -> None:
        if (entry := self.entries.get(job)) is not None:
            self._store.set_priority(job, priority)
            entry.priority = priority
            self._policy.set_priority(job, priority)

    def prune(self, jobs: list[int]) -> None:
        self._store.prune([job for job in jobs if job not in self.entries])

    def change_request(self, entry: JobEntry, request: Request) -> None:
        """Change the request of the job's waiting tasks. The change is not stored."""
        if request != entry.request:
            entry.request = request
            self._policy.cancel(entry.id)
            self._enqueue(entry, time.time())

    def cancel(self, ref: Ref) -> tuple[int, list[RunningAttempt]]:
        """Cancel a job or task. Return how many waiting tasks ended, and the attempts to stop."""
        if not self.is_open(ref):
            return 0, []
        entry, task = self.entries[ref[0]], ref[1]
        runs = [run for number, run in entry.running.items() if task in (None, number)]
        for run in runs:
            run.cancelling = True
            self._store.task_is_cancelling(*run.attempt[:2])
        count = self._drop_waiting(entry, task, CANCELLED)
        self._notify()
        return count, runs

    def start(self, entry: JobEntry, allocation: Allocation, now: float) -> RunningAttempt:
        """Record the start of the job's next waiting task."""
        task, attempts = entry.waiting.popitem()
        run = entry.running[task] = RunningAttempt(
            entry, Attempt(entry.id, task, attempts + 1), allocation
        )
        self._store.task_starts(run.attempt, allocation, now)
        if not (entry.is_array and entry.started):
            entry.started = True
            self._store.job_is(entry.id, State.RUNNING)
        return run

    def requeue_unstarted(self, run: RunningAttempt) -> None:
        """Undo the start of an attempt that never ran. It does not count against the retries."""
        self._wait_again(run, run.attempt.number - 1, "")
        if run.cancelling:
            self._drop_waiting(run.entry, run.attempt.task, CANCELLED)
            self._notify()

    def end(self, run: RunningAttempt, end: Ended) -> None:
        """Record the end of an attempt. The task waits again if it may be retried."""
        entry, (_, task, number) = run.entry, run.attempt
        state = _RESULTS.get(end.result, State.FAILED)
        may_retry = number <= entry.retries or (run.interrupted and end.result == "lost")
        if may_retry and not run.cancelling and state in (State.FAILED, State.TIMED_OUT):
            self._wait_again(run, number, f"attempt {number}: {end.reason}")
            return
        del entry.running[task]
        self._store.task_ends(end, state)
        self._tasks_ended(entry, [task], state)
        self._notify()

    def _enter(self, id: int, spec: Spec, priority: int, is_array: bool) -> JobEntry:
        grace = GRACE if spec.grace is None else spec.grace
        entry = JobEntry(
            id, request_of(spec), priority, spec.retries, spec.time_limit, grace, is_array
        )
        self.entries[id] = entry
        return entry

    def _admit(self, entry: JobEntry, after: tuple[Ref, ...], since: float) -> None:
        """Give a job to the policy, or have it wait for its dependencies, or cancel it."""
        awaited = {ref for ref in after if self.is_open(ref)}
        for ref in after:
            if ref not in awaited and (state := self._final_state(ref)) is not State.SUCCEEDED:
                self._cancel_dependent(entry, ref, state)
                self._notify()
                return
        if awaited:
            entry.awaited = awaited
            watcher = partial(self._dependency_ended, entry)
            for ref in awaited:
                self.watch(ref, watcher)
        elif entry.waiting:
            self._enqueue(entry, since)

    def _final_state(self, ref: Ref) -> State:
        """Return the state of a dependency that is not open."""
        try:
            state = self._store.state_of(ref)
        except RefusedError:
            return State.SUCCEEDED  # it was pruned; had it failed, its dependents would have ended
        return state if state.ended else State.CANCELLED  # `load` has just cancelled it

    def _dependency_ended(self, entry: JobEntry, ref: Ref, state: State) -> None:
        if entry.id not in self.entries or not entry.awaited:
            return
        if state is not State.SUCCEEDED:
            self._cancel_dependent(entry, ref, state)
            return
        entry.awaited.remove(ref)
        if not entry.awaited:
            self._enqueue(entry, time.time())

    def _enqueue(self, entry: JobEntry, since: float) -> None:
        self._policy.add(entry.id, entry.request, since, entry.priority, len(entry.waiting))

    def _cancel_dependent(self, entry: JobEntry, ref: Ref, state: State) -> None:
        reason = f"it depends on job {label(*ref)}, which {_OUTCOMES[state]}"
        log.debug("job %d cancelled: %s", entry.id, reason)
        self._drop_waiting(entry, None, reason)

    def _wait_again(self, run: RunningAttempt, attempts: int, reason: str) -> None:
        log.debug("%s goes back to waiting", run)
        entry, task = run.entry, run.attempt.task
        del entry.running[task]
        entry.waiting[task] = attempts
        self._store.task_waits_again(entry.id, task, attempts, reason)
        if not entry.is_array:
            self._store.job_is(entry.id, State.WAITING)
        self._policy.add(entry.id, entry.request, time.time(), entry.priority, 1)

    def _drop_waiting(self, entry: JobEntry, task: int | None, reason: str) -> int:
        """Cancel one task or all, if they wait. Return how many did."""
        tasks = list(entry.waiting) if task is None else [task] * (task in entry.waiting)
        if tasks:
            for dropped in tasks:
                del entry.waiting[dropped]
            self._policy.cancel(entry.id, len(tasks))
            self._store.waiting_tasks_are_cancelled((entry.id, task), reason, time.time())
            self._tasks_ended(entry, tasks, State.CANCELLED)
        return len(tasks)

    def _tasks_ended(self, entry: JobEntry, tasks: list[int], state: State) -> None:
        if state is not State.SUCCEEDED:
            entry.worst = max(entry.worst, state, key=_BEST_TO_WORST.index)
        watched = self._watchers.get(entry.id, {})
        self._unnotified += (((entry.id, task), state) for task in tasks if task in watched)
        if not entry.waiting and not entry.running:
            del self.entries[entry.id]
            self._store.job_is(entry.id, entry.worst)
            self._unnotified.append(((entry.id, None), entry.worst))

    def _notify(self) -> None:
        """Call the watchers of what has ended.

        Watchers may end more jobs. Those are queued, so that a long chain needs no deep stack.
        """
        while self._unnotified:
            (job, task), state = self._unnotified.popleft()
            watchers = self._watchers.get(job, {}).pop(task, [])
            if task is None:
                self._watchers.pop(job, None)
            for watcher in watchers:
                watcher((job, task), state)
