"""Ends a job's processes, politely first.

the ranks: a signal -> the job's grace period -> SIGKILL
a rank that the job goes on without: time to end by itself -> SIGTERM -> SIGKILL
what a rank left behind: a pause -> SIGTERM -> SIGKILL, but not within the grace period
"""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ringway.control.loop import Callback, Timers
from ringway.launch import processes
from ringway.launch.agent.workers import Worker, WorkerTable

# In seconds:
NOTICE_GRACE = 2.0  # for ranks to notice a failure, and to end by themselves
TERM_GRACE = 1.0  # from SIGTERM to SIGKILL, for a rank that has no work to save
LEFTOVER_PAUSE = 0.1  # for helpers such as `tee` to finish after their rank
LEFTOVER_GRACE = 0.5  # from their SIGTERM to SIGKILL
_SAVING = 0.25  # between looks at those that may be saving their work
_DYING = 0.01  # between looks at those that have been killed

_SHELLS = {b"sh", b"bash", b"dash", b"ksh", b"zsh", b"csh", b"tcsh", b"fish"}
_Group = dict[int, processes.Process]  # a rank's process group, by process id


class Terminator:
    def __init__(self, timers: Timers, roster: WorkerTable, find: Callable[[], set[int]]) -> None:
        """`find` gives the living processes of the job."""
        self._timers = timers
        self._roster = roster
        self._find = find
        self._told: dict[int, int] = {}  # by rank's process group, the signal that it has had
        self._in_grace = False
        self._had_grace = False

    def begin_grace(self, seconds: float) -> None:
        """Kill the ranks that still run after that long. A job has one grace period at most."""
        if not self._had_grace:
            self._in_grace = self._had_grace = True
            self._timers.call_later(seconds, self.end_grace)

    def end_grace(self) -> None:
        self._in_grace, self._had_grace = False, True
        self.force(self._roster.running, signal.SIGKILL)

    def ask(self, workers: Iterable[Worker], number: int, *, delivered: bool = False) -> None:
        """Signal the ranks that have had no signal yet. If it is `delivered`, only note that."""
        workers = [worker for worker in workers if worker.pid not in self._told]
        in_stages = workers and number == signal.SIGTERM and not delivered
        table = list(processes.all_processes()) if in_stages else []
        for worker in workers:
            if worker.running or delivered:
                self._told[worker.pid] = number
            if worker.running:
                worker.forced = True
                group = _group_of(worker, table)
                if programs := _handling_programs(group, worker.engines):
                    self._terminate_in_stages(worker, group, programs)
                else:
                    target = -worker.pid if os.getpgid(worker.pid) == worker.pid else worker.pid
                    _urge([target], 0 if delivered else number)

    def _terminate_in_stages(self, worker: Worker, group: _Group, programs: set[int]) -> None:
        """Send SIGTERM to the programs and their wrappers now, and to the rest after their end.

        A program needs its helpers, such as a DataLoader's workers or `tee`, while it saves.
        """
        first = programs.union(*(_ancestors(group, pid) for pid in programs))
        _urge(first, signal.SIGTERM)

        def signal_helpers() -> None:
            members = set(_group_of(worker, processes.all_processes()))
            if members & programs:
                self._timers.call_later(_SAVING, signal_helpers)
            else:
                _urge(members - first, signal.SIGTERM)

        self._timers.call_later(_SAVING, signal_helpers)

    def end_after_failure(self, grace: float) -> None:
        """Begin the grace period of a failed job.

        A rank that handles RankFailedError gets no SIGTERM, which could end it while it saves.
        """

        def unexcused() -> list[Worker]:
            running, blame = self._roster.running, self._roster.blame
            return [worker for worker in running if worker.gave_up or worker.rank not in blame]

        def end(workers: list[Worker]) -> None:
            self.ask(workers, signal.SIGTERM)
            if self._in_grace and self._roster.running:  # a handler may yet raise
                self._timers.call_later(NOTICE_GRACE, partial(end, unexcused()))

        self.begin_grace(grace)
        end(unexcused())

    def force(
        self, workers: Iterable[Worker], number: int = signal.SIGTERM, grace: float = TERM_GRACE
    ) -> None:
        """Signal those that still run, and kill them after `grace`."""
        running = [worker for worker in workers if worker.running]
        if number == signal.SIGKILL:
            for worker in running:
                worker.forced = True
            # Not yet their children: multiprocessing's tracker, for one, has files to remove.
            processes.send([worker.pid for worker in running], number)
        elif running:
            self.ask(running, number)
            self._timers.call_later(grace, lambda: self.force(running, signal.SIGKILL))

    def force_soon(self, worker: Worker, grace: float = TERM_GRACE) -> None:
        self._timers.call_later(NOTICE_GRACE, lambda: self.force([worker], grace=grace))

    def sweep_group(self, worker: Worker, then: Callback) -> None:
        """End the process group of a rank that has just ended."""
        # An empty group's number is free for others, so each step needs the last to reach it.
        steps = [(0, LEFTOVER_PAUSE), (signal.SIGTERM, LEFTOVER_GRACE), (signal.SIGKILL, 0.0)]

        def step() -> None:
            if self._in_grace and processes.send([-worker.pid], 0):
                self._timers.call_later(_SAVING, step)
            elif steps and _urge([-worker.pid], steps[0][0]):
                self._timers.call_later(steps.pop(0)[1], step)
            else:
                then()

        step()

    def sweep_all(self, then: Callback) -> None:
        """End whatever is left of the job, daemons too.

        The shell around a program dies at once, which must not cut that program's grace period.
        """

        def terminate() -> None:
            left = self._leftovers()
            pids = [process.pid for process in left if not self._has_heard(process)]
            _urge(pids, signal.SIGTERM)
            self._timers.call_later(LEFTOVER_GRACE if left else 0, wait)

        def wait() -> None:
            if self._in_grace and any(map(self._may_be_saving, self._leftovers())):
                self._timers.call_later(_SAVING, wait)
            else:
                kill()

        def kill() -> None:
            processes.freeze(self._find)  # or one that keeps forking could stay a step ahead
            if processes.send(self._find(), signal.SIGKILL):
                self._timers.call_later(_DYING, kill)
            else:
                then()

        self._timers.call_later(LEFTOVER_PAUSE, terminate)

    def _leftovers(self) -> list[processes.Process]:
        found = processes.send(self._find(), 0)
        return [process for process in processes.all_processes() if process.pid in found]

    def _has_heard(self, process: processes.Process) -> bool:
        """Whether it has had its rank's signal. A shell's background command ignores Ctrl-C."""
        number = self._told.get(process.group)
        return number is not None and not process.ignores(number)

    def _may_be_saving(self, process: processes.Process) -> bool:
        """Only a daemon that ignores SIGTERM is not worth the wait."""
        return process.group in self._told or not process.ignores(signal.SIGTERM)


def _group_of(worker: Worker, table: Iterable[processes.Process]) -> _Group:
    return {one.pid: one for one in table if one.group == worker.pid and not one.dead}


def _handling_programs(group: _Group, engines: set[int]) -> set[int]:
    """The processes that handle SIGTERM for their descendants, and those that run an engine.

    A shell does not count, since it runs a trap only after its foreground command has ended.
    """
    handlers = {
        pid for pid, one in group.items() if one.catches(signal.SIGTERM) and one.name not in _SHELLS
    }
    programs = {pid for pid in handlers if handlers.isdisjoint(_ancestors(group, pid))}
    return programs and programs | (engines & group.keys())


def _ancestors(group: _Group, pid: int) -> Iterator[int]:
    while (pid := group[pid].parent) in group:
        yield pid


def _urge(pids: Iterable[int], number: int) -> set[int]:
    reached = processes.send(pids, number)
    processes.send(reached, signal.SIGCONT)  # a stopped process would not act on it
    return reached
