"""The queue as its users see it."""

import math
import os
import sqlite3
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import cast

import msgspec

from ringway.errors import DeadlineError
from ringway.launch.grace import grace_seconds
from ringway.scheduler import database, protocol, queries
from ringway.scheduler.backend_config import ENGINES, LOCAL, cluster_of
from ringway.scheduler.client import arguments, connection, reported
from ringway.scheduler.client.arguments import Amount, Id, Word
from ringway.scheduler.client.waiting import Waiter
from ringway.scheduler.protocol import Ref
from ringway.scheduler.records import (
    Job,
    Output,
    QueueError,
    RefusedError,
    ServerStatus,
    State,
    label,
    legible,
)
from ringway.scheduler.state_dir import StateDir, explained
from ringway.settings import MAX_RANKS, STATE_VARIABLE

_BATCH = 5000  # jobs that the server prunes at a time


class Client:
    """This user's queue on this machine. Threads may share a client.

    Bad arguments raise `ValueError` (`RefusedError` is one), and all other trouble `QueueError`.
    Their messages are written for users. `state_dir` beats RINGWAY_STATE_DIR.
    """

    def __init__(self, state_dir: str | os.PathLike[str] | None = None) -> None:
        self._home = StateDir.under(state_dir)
        self._named = state_dir is not None or bool(os.environ.get(STATE_VARIABLE))

    def submit(
        self,
        command: Sequence[Word],
        *,
        name: str | None = None,
        ranks: int | None = None,
        nodes: int | None = None,
        group: str | None = None,
        cpus: Amount | None = None,
        gpus: Amount | None = None,
        memory: Amount | None = None,
        resources: Mapping[str, Amount] | None = None,
        variants: Iterable[Mapping[str, Amount]] = (),
        priority: int = 0,
        time_limit: float | str | None = None,
        grace: float | str | None = None,
        array: str | Iterable[int] | None = None,
        after: Iterable[Id] | Id = (),
        retries: int = 0,
        folder: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> int:
        """Queue a job, and return its id once that is on record. Starts a server if none runs.

        Amounts are per rank, and `cpus` is 1 unless given. Each of `variants`, such as
        {"cpus": 2, "gpus": 1}, is laid over the other amounts. `array` is indices, or text like
        "1-100", "0-20:5" or "1,4,9". `folder` and `env` are by default this process's.
        `grace` is the time from SIGTERM to SIGKILL when the job is ended, by default 30 seconds.

        `group` keeps it to those workers. A job that must wait for its cluster to grow is queued
        with a `RuntimeWarning`.
        """
        cwd, variables = arguments.folder(folder), arguments.environment(env)
        if self._named:  # so that what the job submits comes to this queue too
            variables[os.fsencode(STATE_VARIABLE)] = os.fsencode(self._home.root)
        if folder is not None and b"PWD" in variables:
            variables[b"PWD"] = os.fsencode(cwd)
        if nodes is not None:
            nodes = arguments.whole("nodes", nodes, 1, MAX_RANKS)
        ranks = arguments.whole("ranks", (nodes or 1) if ranks is None else ranks, 1, MAX_RANKS)
        if ranks < (nodes or 1):
            raise RefusedError(f"a job on {nodes} nodes needs at least as many ranks, not {ranks}")
        base = arguments.amounts(resources, cpus=cpus, gpus=gpus, memory=memory)
        after = [after] if isinstance(after, int | str) else after
        spec = protocol.Spec(
            command=arguments.command(command, cwd, variables, here=group is None),
            folder=os.fsencode(cwd),
            umask=arguments.umask(),
            ranks=ranks,
            nodes=nodes,
            variants=arguments.variants(base, variants),
            time_limit=arguments.time_limit(time_limit),
            retries=arguments.whole("retries", retries, 0, 1_000_000),
            after=tuple(dict.fromkeys(map(arguments.ref, after))),
            group=None if group is None else arguments.group(group),
            grace=None if grace is None else grace_seconds(grace),
        )
        request = protocol.Submit(
            token=time.time_ns().to_bytes(8) + os.urandom(8),  # in order, which suits an index
            name=arguments.name(name, spec.command),
            spec=cast(protocol.Spec, msgspec.Raw(spec.pack())),
            environment=variables,
            priority=arguments.priority(priority),
            array=None if array is None else arguments.indices(array),
        )
        done = connection.ask(self._home, request)
        if done.text:
            text = f"job {done.number} waits for other workers to join: {done.text}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return done.number

    def jobs(
        self,
        *ids: Id,
        states: Iterable[State | str] = (),
        name: str | None = None,
        tasks: bool = False,
        limit: int | None = None,
    ) -> list[Job]:
        """The jobs in order of id: all or those named, in any of `states`, with a name like `name`.

        `name` is a shell pattern. An array is one entry, or with `tasks` one for each task.
        `limit` keeps the newest.
        """
        refs = [*map(arguments.ref, ids)]
        wanted = {*map(State, [states] if isinstance(states, str) else states)}
        if limit is not None:
            limit = arguments.whole("limit", limit, 0, 1 << 62)
        if name is not None:
            name = legible(name).replace("[!", "[^")
        self._revive()
        with self._view(refs) as view:
            if view is None:
                return []
            return queries.find(view, refs, states=wanted, name=name, tasks=tasks, limit=limit)

    def job(self, id: Id) -> Job:
        """One job, array or task."""
        return self.jobs(id)[0]

    def counts(self) -> dict[State, int]:
        """How many tasks are in each state. A plain job is one task."""
        self._revive()
        with self._view() as view:
            return dict.fromkeys(State, 0) if view is None else queries.counts(view)

    def wait(self, *ids: Id, timeout: float | None = None, all: bool = False) -> list[Job]:
        """Wait until these have all ended, and return them. `DeadlineError` after `timeout`.

        `all` stands for the jobs that have not ended, and for those that have failed or timed out
        and that no wait has returned yet.

        While no job can start, as when the cluster has gone, a `RuntimeWarning` says why.
        """
        refs = _named(ids, all)
        if all:
            refs = [(job.id, None) for job in self.jobs(states=[State.WAITING, State.RUNNING])]
        self._await(refs, timeout)
        with self._view(refs) as view:
            if view is None:
                return []
            ended = [queries.find(view, [ref])[0] for ref in refs]
            if all:
                by_id = {
                    job.id: job for job in ended + reported.unreported_failures(self._home, view)
                }
                ended = [by_id[id] for id in sorted(by_id)]
        reported.remember(self._home, ended)
        return ended

    def logs(self, id: Id, *, follow: bool = False) -> Iterator[Output]:
        """What the job wrote, task by task and attempt by attempt. With `follow`, until it ends."""
        from ringway.scheduler.client.logs import LogReader

        ref = arguments.ref(id)
        reader = LogReader(self._home, ref)
        return reader.follow() if self._not_ended([ref]) and follow else reader.news()

    def cancel(self, *ids: Id, wait: bool = False) -> int:
        """Cancel what has not ended, and return how many tasks that is.

        Those that run stay running until their last process has gone. With `wait`, it returns then.
        """
        refs = self._not_ended([*map(arguments.ref, ids)])
        count = connection.ask(self._home, protocol.Cancel(refs)).number if refs else 0
        if wait:
            self._await(refs, None)
        return count

    def why(self, id: Id) -> str:
        """What a job waits for, or else what became of it. Completes "job 17 ..."."""
        ref = arguments.ref(id)
        self._revive()
        if self._not_ended([ref]):
            done = connection.ask_if_running(self._home, protocol.Why(ref))
            if done is None and self.job(id).state is State.RUNNING:
                return "was running when the server stopped; `ringway server start` will tell more"
            if done is None:
                return (
                    "waits for a server, since none is running; `ringway server start` starts one"
                )
            if done.text:
                return done.text
        return queries.outcome(self.job(id))

    def set_priority(self, id: Id, priority: int) -> None:
        """Change the priority of a job or a whole array that has not ended. Larger is sooner."""
        job, task = arguments.ref(id)
        if task is not None:
            raise RefusedError(f"the tasks of an array share one priority; name the array, {job}")
        request = protocol.Prioritize(job, arguments.priority(priority))
        if not self._not_ended([(job, None)]):
            raise RefusedError(f"job {job} has ended, so its priority no longer matters")
        connection.ask(self._home, request)

    def prune(self, *ids: Id, older_than: float | str | None = None, all: bool = False) -> int:
        """Forget ended jobs and delete their logs. Returns how many.

        It takes the jobs named, or `all`. `older_than` (seconds, or like "7d") narrows these to
        those that ended longer ago. With no ids and without `all`, it takes no job.
        """
        from ringway.launch.queue_agent import logs

        refs = _named(ids, all)
        age = arguments.seconds("older_than", 0 if older_than is None else older_than)
        if not refs and not all:
            return 0
        for job, task in refs:
            if task is not None:
                raise RefusedError(f"an array is pruned as a whole; name the array, {job}")
        for job, _ in self._not_ended(refs):
            raise RefusedError(f"job {job} has not ended; cancel it first")
        with self._view() as view:
            jobs = [] if view is None else queries.ended_before(view, time.time() - age)
        if refs:
            jobs = sorted({job for job, _ in refs}.intersection(jobs))
        logs.remove(self._home.agent, jobs)  # first, since on a full disk the rest needs room
        for first in range(0, len(jobs), _BATCH):
            connection.ask(self._home, protocol.Prune(jobs[first : first + _BATCH]))
        if jobs:
            reported.forget(self._home, jobs)
        return len(jobs)

    def start_server(
        self,
        *,
        cpus: Amount | None = None,
        gpus: Amount | None = None,
        memory: Amount | None = None,
        resources: Mapping[str, Amount] | None = None,
        detect: bool = False,
        engine: str | None = None,
        groups: Mapping[str, str | Iterable[str]] | None = None,
    ) -> ServerStatus:
        """Start a server unless one runs, and set the given parts of each worker's capacity.

        These are remembered, also across restarts, until a call with `detect` forgets them.
        So are `groups`, with shell patterns for the names of each one's workers. `engine` is
        "local", "slurm" or "ray", and by default that of the last server.
        """
        amounts = arguments.amounts(resources, cpus=cpus, gpus=gpus, memory=memory)
        if amounts.get("cpus") == 0:
            raise RefusedError("cpus=0 is not valid; no job could run")
        if amounts.get("gpus", 0) % 1 or amounts.get("gpus", 0) > 1024:
            raise RefusedError(f"gpus={gpus} is not valid; it takes 0 to 1024 whole cards")
        if engine not in (None, *ENGINES):
            raise RefusedError(f"there is no engine {engine!r}; there are {', '.join(ENGINES)}")
        request = protocol.Configure(amounts, detect, arguments.groups(groups or {}))
        if (old := self.status()) is not None and _must_go(old, engine):
            if old.running:
                raise RefusedError(
                    f"the server runs tasks on the engine {old.engine}, and cannot move meanwhile"
                )
            self.stop_server()
        status = connection.ask(self._home, request, engine).status
        assert status is not None
        return status

    def stop_server(self, *, cancel: bool = False, requeue: bool = False) -> ServerStatus | None:
        """Stop the server, and return its last status. None if none was running.

        Running jobs go on, and the next server records their results and starts those that wait.
        With `cancel`, all of these are cancelled first, and no process is left.

        Jobs on a cluster's nodes cannot go on, so it refuses while any run, unless `cancel` is
        given, or `requeue`, which ends them and has them wait again.
        """
        with self._view() if cancel or requeue else nullcontext() as view:
            left = cancel and view is not None and queries.has_work(view)
            running = [] if view is None else queries.find(view, states=[State.RUNNING])
        grace = max((job.grace for job in running), default=0)
        request = protocol.Stop(cancel, requeue)
        if left:
            done: protocol.Done | None = connection.ask(self._home, request, delay=grace)
        else:
            done = connection.ask_if_running(self._home, request, delay=grace)
        if done is None:
            with explained("cannot mark the server as stopped"):
                self._home.mark_stopped()
            return None
        assert done.status is not None
        connection.await_exit(done.status.pid)
        return done.status

    def status(self) -> ServerStatus | None:
        """None if no server runs. It never starts one."""
        done = connection.ask_if_running(self._home, protocol.Status())
        return None if done is None else done.status

    def _revive(self) -> None:
        """Replace a server that died with work unfinished. If that fails, read what there is."""
        with suppress(OSError, QueueError):
            if not self._home.is_served() and self._home.socket.exists():
                with self._view() as view:
                    needed = view is not None and queries.has_work(view)
                if needed:
                    connection.ask(self._home, protocol.Status())

    def _await(self, refs: Sequence[Ref], timeout: float | None) -> None:
        if pending := self._not_ended(refs):
            limit = math.inf if timeout is None else arguments.seconds("timeout", timeout)
            with closing(Waiter(self._home, pending)) as waiter:
                if not waiter.wait(limit) and (late := self._not_ended(pending)):
                    raise DeadlineError(f"job {label(*late[0])} has not ended within {limit:g} s")

    def _not_ended(self, refs: Sequence[Ref]) -> list[Ref]:
        with self._view(refs) as view:
            return [ref for ref in refs if view and not queries.state_of(view, ref).ended]

    @contextmanager
    def _view(self, refs: Sequence[Ref] = ()) -> Iterator[sqlite3.Connection | None]:
        """None if nothing was ever submitted, in which case `refs` are refused."""
        with explained("cannot read the queue"):
            exists = self._home.database.exists()
        if exists:
            with database.reading(self._home.database) as view:
                yield view
        elif refs:
            raise RefusedError(f"there is no job {refs[0][0]}")
        else:
            yield None


def _named(ids: Sequence[Id], everything: bool) -> list[Ref]:
    if ids and everything:
        raise RefusedError("give the jobs' ids or all=True, not both")
    return [*map(arguments.ref, ids)]


def _must_go(old: ServerStatus, engine: str | None) -> bool:
    """Whether a new server is needed: on another cluster, or to say why it has no workers."""
    if engine and (old.engine, old.cluster) != (engine, cluster_of(engine, os.environ)):
        return True
    return old.engine != LOCAL and not old.workers
