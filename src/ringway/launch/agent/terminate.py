"""Ends a job's processes: first with a signal that they can handle, then with SIGKILL.

the ranks of a job                     a signal -> the job's grace period -> SIGKILL
a rank that the job goes on without    time to end by itself -> SIGTERM -> SIGKILL
what a rank has left behind            a pause -> SIGTERM -> SIGKILL, but not in the grace period
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from signal import SIGCONT, SIGKILL, SIGTERM

from ringway.control.loop import Callback, Loop, Timers
from ringway.launch import processes
from ringway.launch.agent.workers import Worker, WorkerTable

# In seconds:
NOTICE_GRACE = 2.0  # for ranks to notice a failure, and to end by themselves
TERM_GRACE = 1.0  # from SIGTERM to SIGKILL, for a rank that has no work to save
_LEFTOVER_DELAY = 0.1  # for helpers such as `tee` to finish after their rank
_LEFTOVER_GRACE = 0.5  # from their SIGTERM to SIGKILL
_SAVING_INTERVAL = 0.25  # between checks on processes that may be saving their work
_DYING_INTERVAL = 0.01  # between checks on processes that have been killed

_SHELLS = {b"sh", b"bash", b"dash", b"ksh", b"zsh", b"csh", b"tcsh", b"fish"}
_Group = dict[int, processes.Process]  # a rank's process group, by process id


class Terminator:
    """Signals and kills the processes of one job. `find` returns those that are alive."""

    def __init__(self, timers: Timers, workers: WorkerTable, find: Callable[[], set[int]]) -> None:
        self._timers = timers
        self._workers = workers
        self._find = find
        self._signalled: dict[int, int] = {}  # by rank's process group, the signal that it has had
        self._in_grace = False
        self._had_grace = False

    def begin_grace(self, seconds: float) -> None:
        """Kill the ranks that still run after that long. A job has one grace period at most."""
        if not self._had_grace:
            self._in_grace = self._had_grace = True
            self._timers.call_later(seconds, self.end_grace)

    def end_grace(self) -> None:
        self._in_grace, self._had_grace = False, True
        self.kill(self._workers.running)

    def signal(self, workers: Iterable[Worker], number: int, *, delivered: bool = False) -> None:
        """Signal those workers that have had no signal yet. If it is `delivered`, only note it."""
        workers = [worker for worker in workers if worker.pid not in self._signalled]
        in_stages = workers and number == SIGTERM and not delivered
        table = list(processes.all_processes()) if in_stages else []
        for worker in workers:
            if worker.running or delivered:
                self._signalled[worker.pid] = number
            if worker.running:
                worker.forced = True
                group = _group_of(worker, table)
                if programs := _handling_programs(group, worker.engine_pids):
                    self._terminate_in_stages(worker, group, programs)
                else:
                    target = -worker.pid if os.getpgid(worker.pid) == worker.pid else worker.pid
                    _send_and_wake([target], 0 if delivered else number)

    def _terminate_in_stages(self, worker: Worker, group: _Group, programs: set[int]) -> None:
        """Send SIGTERM to the programs and their wrappers now, and to the rest after their end.

        A program needs its helpers, such as a DataLoader's workers or `tee`, while it saves.
        """
        first = programs.union(*(_ancestors(group, pid) for pid in programs))
        _send_and_wake(first, SIGTERM)

        def signal_helpers() -> None:
            members = set(_group_of(worker, processes.all_processes()))
            if members & programs:
                self._timers.call_later(_SAVING_INTERVAL, signal_helpers)
            else:
                _send_and_wake(members - first, SIGTERM)

        self._timers.call_later(_SAVING_INTERVAL, signal_helpers)

    def end_after_failure(self, grace: float) -> None:
        """Begin the grace period of a failed job.

        A rank that handles RankFailedError gets no SIGTERM, which could end it while it saves.
        """

        def not_handling() -> list[Worker]:
            running, blame = self._workers.running, self._workers.blame
            return [worker for worker in running if worker.gave_up or worker.rank not in blame]

        def end(workers: list[Worker]) -> None:
            self.signal(workers, SIGTERM)
            if self._in_grace and self._workers.running:  # a handler may yet raise
                self._timers.call_later(NOTICE_GRACE, partial(end, not_handling()))

        self.begin_grace(grace)
        end(not_handling())

    def terminate(self, workers: Iterable[Worker], grace: float = TERM_GRACE) -> None:
        """Send SIGTERM to those workers that still run, and kill them after `grace` seconds."""
        if running := [worker for worker in workers if worker.running]:
            self.signal(running, SIGTERM)
            self._timers.call_later(grace, partial(self.kill, running))

    def terminate_soon(self, worker: Worker, grace: float = TERM_GRACE) -> None:
        """Terminate a worker, unless it ends by itself within `NOTICE_GRACE`."""
        self._timers.call_later(NOTICE_GRACE, partial(self.terminate, [worker], grace))

    def kill(self, workers: Iterable[Worker]) -> None:
        """Kill those workers that still run.

        Their children are spared for now: multiprocessing's tracker, for one, has files to remove.
        """
        for worker in workers:
            if worker.running:
                worker.forced = True
                processes.send([worker.pid], SIGKILL)

    def clean_up_rank(self, worker: Worker, then: Callback) -> None:
        """End the process group of a rank that has just ended, and call `then`."""
        # The id of an empty group may be reused, so a step runs only if the last one reached it.
        steps = [(0, _LEFTOVER_DELAY), (SIGTERM, _LEFTOVER_GRACE), (SIGKILL, 0.0)]

        def step() -> None:
            if self._in_grace and processes.send([-worker.pid], 0):
                self._timers.call_later(_SAVING_INTERVAL, step)
            elif steps and _send_and_wake([-worker.pid], steps[0][0]):
                self._timers.call_later(steps.pop(0)[1], step)
            else:
                then()

        step()

    def clean_up_job(self, then: Callback) -> None:
        """End whatever is left of the job, daemons too, and call `then`.

        The shell around a program dies at once, which must not cut that program's grace period.
        """

        def terminate() -> None:
            left = self._leftovers()
            _send_and_wake([one.pid for one in left if not self._was_signalled(one)], SIGTERM)
            self._timers.call_later(_LEFTOVER_GRACE if left else 0, wait)

        def wait() -> None:
            if self._in_grace and any(map(self._may_be_saving, self._leftovers())):
                self._timers.call_later(_SAVING_INTERVAL, wait)
            else:
                kill_all(self._timers, self._find, then)

        self._timers.call_later(_LEFTOVER_DELAY, terminate)

    def _leftovers(self) -> list[processes.Process]:
        found = processes.send(self._find(), 0)
        return [process for process in processes.all_processes() if process.pid in found]

    def _was_signalled(self, process: processes.Process) -> bool:
        """Whether a process got its rank's signal. A shell's background command ignores Ctrl-C."""
        number = self._signalled.get(process.group)
        return number is not None and not process.ignores(number)

    def _may_be_saving(self, process: processes.Process) -> bool:
        """Whether a process is worth waiting for. Only a daemon that ignores SIGTERM is not."""
        return process.group in self._signalled or not process.ignores(SIGTERM)


def kill_all(timers: Loop | Timers, find: Callable[[], set[int]], then: Callback) -> None:
    """Kill what `find` returns, without blocking. Call `then` once nothing killable is left."""
    processes.freeze(find)  # or a process that keeps forking could stay a step ahead
    if processes.send(find(), SIGKILL):
        timers.call_later(_DYING_INTERVAL, partial(kill_all, timers, find, then))
    else:
        then()


def _group_of(worker: Worker, table: Iterable[processes.Process]) -> _Group:
    return {one.pid: one for one in table if one.group == worker.pid and not one.dead}


def _handling_programs(group: _Group, engine_pids: set[int]) -> set[int]:
    """Return the topmost processes that handle SIGTERM and, if there are any, the engines' too.

    A shell does not count, since it runs a trap only after its foreground command has ended.
    """
    handlers = {
        pid for pid, one in group.items() if one.catches(SIGTERM) and one.name not in _SHELLS
    }
    programs = {pid for pid in handlers if handlers.isdisjoint(_ancestors(group, pid))}
    return programs and programs | (engine_pids & group.keys())


def _ancestors(group: _Group, pid: int) -> Iterator[int]:
    while (pid := group[pid].parent) in group:
        yield pid


def _send_and_wake(pids: Iterable[int], number: int) -> set[int]:
    reached = processes.send(pids, number)
    processes.send(reached, SIGCONT)  # a stopped process would not act on the signal
    return reached
