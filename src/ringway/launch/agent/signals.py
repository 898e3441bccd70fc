"""Passes signals on to the ranks, so that each gets a signal once and no user signal ends one."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ringway.control.loop import Timers
from ringway.launch import processes
from ringway.launch.agent.children import Children
from ringway.launch.agent.workers import WorkerTable
from ringway.launch.masks import USER_SIGNALS

# In seconds:
_BROADCAST_TIME = 0.2  # for a signal to all processes to reach the last of them
_BROADCAST_MEMORY = 0.7  # after such a signal, in which the launcher's copy of it may still arrive
_FIRST_RETRY = 0.05  # between checks for a rank's handler
_LONGEST_RETRY = 2.0


class BroadcastDetector:
    """Finds out whether a signal went to every process of the job, and so need not be passed on.

    Slurm and systemd signal either a job's first process or all of them, as they are configured.
    The agent cannot tell which from its own signals. So it keeps an idle child, the probe, which
    only a signal to all processes reaches, and watches what kills that child.
    """

    def __init__(self, children: Children, timers: Timers) -> None:
        self.checking: set[int] = set()  # the signals for which an answer is pending
        self._children = children
        self._timers = timers
        self._seen: dict[int, float] = {}  # by signal, the time of the last broadcast
        self._probe: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._input, self._writer = os.pipe()  # the probe ends when the agent's exit closes these
        self._start_probe()

    def check(self, number: int, then: Callable[[bool], None]) -> None:
        """Soon call `then` with whether the signal was a broadcast. Repeats until then are lost."""

        def answer() -> None:
            self.checking.remove(number)
            then(number in self._seen and time.monotonic() - self._seen[number] < _BROADCAST_MEMORY)

        if number not in self.checking:
            self.checking.add(number)
            self._timers.call_later(_BROADCAST_TIME, answer)

    def close(self) -> None:
        self._closed = True
        if self._probe is not None:
            os.kill(self._probe.pid, signal.SIGKILL)

    def _start_probe(self) -> None:
        with suppress(OSError):  # without a probe, the ranks may get a signal twice
            self._probe = subprocess.Popen(
                ["cat"], stdin=self._input, stderr=subprocess.DEVNULL, process_group=0
            )
            self._children.helpers.add(self._probe.pid)
            self._children.watch(self._probe, self._on_exit)

    def _on_exit(self, status: int) -> None:
        self._probe = None
        if status < 0:
            self._seen[-status] = time.monotonic()
            if not self._closed:
                self._start_probe()


class Notifier:
    """Passes SIGUSR1 and SIGUSR2 on to each rank as soon as that rank has a handler for it."""

    def __init__(self, workers: WorkerTable, timers: Timers, broadcasts: BroadcastDetector) -> None:
        self._workers = workers
        self._timers = timers
        self._broadcasts = broadcasts
        self._pending: dict[int, set[int]] = {}  # by signal, the ranks that have yet to get it

    def notify(self, number: int) -> None:
        self._broadcasts.check(number, partial(self._begin, number))

    def _begin(self, number: int, was_broadcast: bool) -> None:
        ranks = {worker.rank for worker in self._workers.running}.union(self._workers.unstarted)
        if was_broadcast:
            ranks -= self._handlers(number).keys()
        self._pending[number] = ranks
        self._deliver(number, ranks, _FIRST_RETRY)

    def _deliver(self, number: int, ranks: set[int], delay: float) -> None:
        if self._pending[number] is not ranks:  # a later signal has taken over
            return
        for rank, pids in self._handlers(number).items():
            if rank in ranks:
                ranks.remove(rank)
                processes.send(pids, number)
        if ranks:
            longer = min(1.2 * delay, _LONGEST_RETRY)
            self._timers.call_later(delay, partial(self._deliver, number, ranks, longer))

    def _handlers(self, number: int) -> dict[int, list[int]]:
        """Return, by rank, the topmost processes of its process group that handle the signal.

        That is the rank itself, or the program inside a shell script, but not a forked helper.
        """
        ranks = {worker.pid: worker.rank for worker in self._workers.running}
        handling = {
            process.pid: process
            for process in processes.all_processes()
            if process.catches(number) and (process.pid in ranks or process.group in ranks)
        }
        found: dict[int, list[int]] = {}
        for pid, process in handling.items():
            if process.parent not in handling:
                found.setdefault(ranks[pid if pid in ranks else process.group], []).append(pid)
        return found


def protect_ranks(command: Sequence[bytes]) -> None:
    """Make ranks that are Python programs ignore SIGUSR1 and SIGUSR2 until they set a handler.

    A cluster may signal the ranks directly while they still import. Other programs are left as
    they are, since a shell cannot trap a signal that was ignored when it started. For the same
    reason, `init` replaces the ignoring with a handler.
    """

    def ignore() -> None:
        for number in USER_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    if command[0].rpartition(b"/")[2].startswith(b"python"):
        os.register_at_fork(after_in_child=ignore)  # the agent forks only to start ranks
