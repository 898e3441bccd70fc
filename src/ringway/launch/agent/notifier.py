"""Passes SIGUSR1 and SIGUSR2 on to the ranks, in such a way that neither ends one.

A rank gets the signal once it has a handler for it, so one that is still starting gets it later.
"""

import os
import signal
from collections.abc import Sequence
from functools import partial

from ringway.control.loop import Timers
from ringway.launch import processes
from ringway.launch.agent.broadcasts import Broadcasts
from ringway.launch.agent.workers import WorkerTable
from ringway.launch.masks import USER_SIGNALS

# Seconds between looks for a handler:
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


class Notifier:
    def __init__(self, roster: WorkerTable, timers: Timers, broadcasts: Broadcasts) -> None:
        self._roster = roster
        self._timers = timers
        self._broadcasts = broadcasts
        self._owed: dict[int, set[int]] = {}  # by signal, the ranks that have yet to get it

    def notify(self, number: int) -> None:
        self._broadcasts.check(number, partial(self._begin, number))

    def _begin(self, number: int, was_broadcast: bool) -> None:
        ranks = {worker.rank for worker in self._roster.running}.union(self._roster.unstarted)
        if was_broadcast:
            ranks -= self._handlers(number).keys()
        self._owed[number] = ranks
        self._deliver(number, ranks, _FIRST_PAUSE)

    def _deliver(self, number: int, ranks: set[int], pause: float) -> None:
        if self._owed[number] is not ranks:  # a later signal has taken over
            return
        for rank, pids in self._handlers(number).items():
            if rank in ranks:
                ranks.remove(rank)
                processes.send(pids, number)
        if ranks:
            longer = min(1.2 * pause, _LONGEST_PAUSE)
            self._timers.call_later(pause, partial(self._deliver, number, ranks, longer))

    def _handlers(self, number: int) -> dict[int, list[int]]:
        """By rank, the processes of its group that handle the signal, unless their parent does.

        That is the rank itself, or the program inside a shell script, but not a forked worker.
        """
        ranks = {worker.pid: worker.rank for worker in self._roster.running}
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
    """Have ranks that are Python programs ignore both signals until they set a handler.

    A cluster may signal the ranks directly while they still import. Other programs are left as
    they are, since a shell cannot trap a signal that was ignored when it started. For the same
    reason, `init` replaces this with a handler.
    """

    def ignore() -> None:
        for number in USER_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    if command[0].rpartition(b"/")[2].startswith(b"python"):
        os.register_at_fork(after_in_child=ignore)  # the agent forks only to start ranks
