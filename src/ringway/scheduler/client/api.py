"""`Client`, the queue's Python interface."""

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
from ringway.scheduler.backend_config import BACKENDS, LOCAL, cluster_of
from ringway.scheduler.client import arguments, connection, reported
from ringway.scheduler.client.arguments import Amount, Id, Word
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

    A job's id is 17 or "17", and "17.3" is task 3 of array 17. Every method raises `ValueError` for
    a bad argument (`RefusedError` is one), and `QueueError` if the queue cannot serve. Their
    messages are written for users.

    Args:
        state_dir: The state folder. It overrides RINGWAY_STATE_DIR.
    """

    def __init__(self, state_dir: str | os.PathLike[str] | None = None) -> None:
        self._state_dir = StateDir.under(state_dir)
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
        """Queue a job, and start a server if none runs.

        A job that must wait for its cluster to grow is queued with a `RuntimeWarning`.

        Args:
            command: The program and its arguments.
            name: The name in listings, by default the program's.
            ranks: The number of ranks, which start together. By default 1, or one per node.
            nodes: With 2 or more, the job takes that many whole workers.
            group: Run only on the workers of this group.
            cpus: CPUs for each rank, by default 1.
            gpus: GPUs for each rank: a whole number, or a share of one.
            memory: Memory for each rank, in bytes or like "4GiB".
            resources: Amounts of other resources for each rank, by name.
            variants: Alternatives such as {"cpus": 2, "gpus": 1}, each of which overrides the other
                amounts. The job runs with any one.
            priority: Larger is more urgent.
            time_limit: The longest that an attempt may run, in seconds or like "1h30m".
            grace: The time from SIGTERM to SIGKILL when the job is ended, by default 30 seconds.
            array: Run one task for each index. Text may be like "1-100", "0-20:5" or "1,4,9".
            after: The jobs that must succeed first.
            retries: How often to queue a task again after it fails or times out.
            folder: The working directory, by default this process's.
            env: The whole environment, by default this process's.

        Returns:
            The job's id, once the job is committed to the database.

        Raises:
            RefusedError: An argument is not valid, the program or a dependency does not exist, or
                the job can never fit the workers.
            TypeError: `command` is one string and not a list.
        """
        cwd, variables = arguments.folder(folder), arguments.environment(env)
        if self._named:  # so that what the job submits comes to this queue too
            variables[os.fsencode(STATE_VARIABLE)] = os.fsencode(self._state_dir.root)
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
        done = connection.call(self._state_dir, request)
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
        """Return the jobs that match, in order of id.

        Args:
            *ids: The jobs to look at, by default all.
            states: Keep only those in one of these states.
            name: Keep only those whose name matches this shell pattern.
            tasks: Give an array an entry for each task, in place of one for the whole.
            limit: Keep only this many, the newest.

        Raises:
            RefusedError: One of `ids` does not exist.
        """
        refs = [*map(arguments.ref, ids)]
        wanted = {*map(State, [states] if isinstance(states, str) else states)}
        if limit is not None:
            limit = arguments.whole("limit", limit, 0, 1 << 62)
        if name is not None:
            name = legible(name).replace("[!", "[^")
        self._replace_dead_server()
        with self._view(refs) as view:
            if view is None:
                return []
            return queries.find(view, refs, states=wanted, name=name, tasks=tasks, limit=limit)

    def job(self, id: Id) -> Job:
        """Return one job, array or task. Raises `RefusedError` if it does not exist."""
        return self.jobs(id)[0]

    def counts(self) -> dict[State, int]:
        """Return the number of tasks in each state. A plain job is one task."""
        self._replace_dead_server()
        with self._view() as view:
            return dict.fromkeys(State, 0) if view is None else queries.counts(view)

    def wait(self, *ids: Id, timeout: float | None = None, all: bool = False) -> list[Job]:
        """Wait until the jobs have all ended, and return them.

        While no job can start, as when the cluster has gone, a `RuntimeWarning` says why.

        Args:
            *ids: The jobs to wait for.
            timeout: The most seconds to wait, by default no limit.
            all: Wait for all jobs that have not ended. The result then also has those that have
                failed or timed out and that no wait has returned yet.

        Raises:
            DeadlineError: A job has not ended after `timeout`.
            RefusedError: One of `ids` does not exist, or both `ids` and `all` are given.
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
                    job.id: job
                    for job in ended + reported.unreported_failures(self._state_dir, view)
                }
                ended = [by_id[id] for id in sorted(by_id)]
        reported.remember(self._state_dir, ended)
        return ended

    def logs(self, id: Id, *, follow: bool = False) -> Iterator[Output]:
        """Return an iterator over what a job wrote, task by task and attempt by attempt.

        Args:
            id: A job, an array or one task.
            follow: Go on yielding new output until the job has ended.

        Raises:
            RefusedError: The job does not exist.
        """
        from ringway.scheduler.client.logs import LogReader

        ref = arguments.ref(id)
        reader = LogReader(self._state_dir, ref)
        return reader.follow() if self._not_ended([ref]) and follow else reader.read_new()

    def cancel(self, *ids: Id, wait: bool = False) -> int:
        """Cancel the jobs that have not ended. A running one stays so until its processes are gone.

        Args:
            *ids: The jobs, arrays or tasks to cancel.
            wait: Return only once they have ended.

        Returns:
            The number of tasks that were cancelled.

        Raises:
            RefusedError: One of `ids` does not exist.
        """
        refs = self._not_ended([*map(arguments.ref, ids)])
        count = connection.call(self._state_dir, protocol.Cancel(refs)).number if refs else 0
        if wait:
            self._await(refs, None)
        return count

    def why(self, id: Id) -> str:
        """Return what a job waits for, or else what became of it, as text that follows "job 17".

        Raises:
            RefusedError: The job does not exist.
        """
        ref = arguments.ref(id)
        self._replace_dead_server()
        if self._not_ended([ref]):
            done = connection.call_if_running(self._state_dir, protocol.Why(ref))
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
        """Change the priority of a job or a whole array. Larger is more urgent.

        Raises:
            RefusedError: The job does not exist, has ended, or is one task of an array.
        """
        job, task = arguments.ref(id)
        if task is not None:
            raise RefusedError(f"the tasks of an array share one priority; name the array, {job}")
        request = protocol.Prioritize(job, arguments.priority(priority))
        if not self._not_ended([(job, None)]):
            raise RefusedError(f"job {job} has ended, so its priority no longer matters")
        connection.call(self._state_dir, request)

    def prune(self, *ids: Id, older_than: float | str | None = None, all: bool = False) -> int:
        """Delete the records and logs of ended jobs. With neither `ids` nor `all`, delete none.

        Args:
            *ids: The jobs or whole arrays to delete.
            older_than: Delete only those that ended longer ago than this, in seconds or like "7d".
            all: Delete all jobs that have ended.

        Returns:
            The number of jobs deleted.

        Raises:
            RefusedError: One of `ids` does not exist, has not ended, or is one task of an array; or
                both `ids` and `all` are given.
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
        logs.remove(self._state_dir.agent, jobs)  # first, since on a full disk the rest needs room
        for first in range(0, len(jobs), _BATCH):
            connection.call(self._state_dir, protocol.Prune(jobs[first : first + _BATCH]))
        if jobs:
            reported.forget(self._state_dir, jobs)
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

        The amounts and groups are remembered, also across restarts.

        Args:
            cpus: The CPUs of each worker.
            gpus: The whole GPUs of each worker.
            memory: The memory of each worker, in bytes or like "64GiB".
            resources: Amounts of other resources, by name.
            detect: First forget the amounts and groups that were set earlier.
            engine: "local", "slurm" or "ray", by default that of the last server.
            groups: For each group, shell patterns for the names of its workers.

        Returns:
            The server's status.

        Raises:
            RefusedError: An argument is not valid, or the engine would change while tasks run.
            QueueError: The server cannot start, or cannot reach the cluster.
        """
        amounts = arguments.amounts(resources, cpus=cpus, gpus=gpus, memory=memory)
        if amounts.get("cpus") == 0:
            raise RefusedError("cpus=0 is not valid; no job could run")
        if amounts.get("gpus", 0) % 1 or amounts.get("gpus", 0) > 1024:
            raise RefusedError(f"gpus={gpus} is not valid; it takes 0 to 1024 whole GPUs")
        if engine not in (None, *BACKENDS):
            raise RefusedError(f"there is no engine {engine!r}; there are {', '.join(BACKENDS)}")
        request = protocol.Configure(amounts, detect, arguments.groups(groups or {}))
        if (old := self.status()) is not None and _needs_new_server(old, engine):
            if old.running:
                raise RefusedError(
                    f"the server runs tasks on the engine {old.engine}, and cannot move meanwhile"
                )
            self.stop_server()
        status = connection.call(self._state_dir, request, engine).status
        assert status is not None
        return status

    def stop_server(self, *, cancel: bool = False, requeue: bool = False) -> ServerStatus | None:
        """Stop the server.

        Jobs that run on this machine go on, and the next server records their results and starts
        those that wait. Jobs on a cluster's nodes cannot go on without the server.

        Args:
            cancel: First cancel all jobs, so that no process is left.
            requeue: End the jobs on a cluster's nodes, and have them wait again.

        Returns:
            The server's last status, or None if none was running.

        Raises:
            RefusedError: Jobs run on a cluster's nodes, and neither option is given.
        """
        with self._view() if cancel or requeue else nullcontext() as view:
            left = cancel and view is not None and queries.has_work(view)
            running = [] if view is None else queries.find(view, states=[State.RUNNING])
        grace = max((job.grace for job in running), default=0)
        request = protocol.Stop(cancel, requeue)
        if left:
            done: protocol.Done | None = connection.call(self._state_dir, request, delay=grace)
        else:
            done = connection.call_if_running(self._state_dir, request, delay=grace)
        if done is None:
            with explained("cannot mark the server as stopped"):
                self._state_dir.mark_stopped()
            return None
        assert done.status is not None
        connection.await_exit(done.status.pid)
        return done.status

    def status(self) -> ServerStatus | None:
        """Return the server's status, or None if no server runs. This never starts one."""
        done = connection.call_if_running(self._state_dir, protocol.Status())
        return None if done is None else done.status

    def _replace_dead_server(self) -> None:
        """Start a server if the last one died with jobs unfinished. Reading works even if not."""
        with suppress(OSError, QueueError):
            if not self._state_dir.is_served() and self._state_dir.socket.exists():
                with self._view() as view:
                    needed = view is not None and queries.has_work(view)
                if needed:
                    connection.call(self._state_dir, protocol.Status())

    def _await(self, refs: Sequence[Ref], timeout: float | None) -> None:
        if pending := self._not_ended(refs):
            limit = math.inf if timeout is None else arguments.seconds("timeout", timeout)
            with closing(connection.Waiter(self._state_dir, pending)) as waiter:
                if not waiter.wait(limit) and (late := self._not_ended(pending)):
                    raise DeadlineError(f"job {label(*late[0])} has not ended within {limit:g} s")

    def _not_ended(self, refs: Sequence[Ref]) -> list[Ref]:
        with self._view(refs) as view:
            return [ref for ref in refs if view and not queries.state_of(view, ref).ended]

    @contextmanager
    def _view(self, refs: Sequence[Ref] = ()) -> Iterator[sqlite3.Connection | None]:
        """Yield a view of the database. If there is none yet, yield None, or refuse any `refs`."""
        with explained("cannot read the queue"):
            exists = self._state_dir.database.exists()
        if exists:
            with database.reading(self._state_dir.database) as view:
                yield view
        elif refs:
            raise RefusedError(f"there is no job {refs[0][0]}")
        else:
            yield None


def _named(ids: Sequence[Id], everything: bool) -> list[Ref]:
    if ids and everything:
        raise RefusedError("give the jobs' ids or all=True, not both")
    return [*map(arguments.ref, ids)]


def _needs_new_server(old: ServerStatus, engine: str | None) -> bool:
    """Return whether to restart: to move to another cluster, or to learn why there is no node."""
    if engine and (old.engine, old.cluster) != (engine, cluster_of(engine, os.environ)):
        return True
    return old.engine != LOCAL and not old.workers
