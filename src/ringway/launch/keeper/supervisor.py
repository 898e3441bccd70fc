"""The life of a job, from its first rank's start until no process of it is left.

Whatever ends a job, it goes down the same steps, and skips those that have nothing to do:

    a rank fails -> SIGTERM to the ranks -> SIGKILL to the ranks
    the last rank ends -> SIGTERM to what the ranks left behind -> SIGKILL to that
"""

import os
import signal
import subprocess
import time
from collections import deque

from ringway.launch import processes
from ringway.launch.keeper.loop import Callback, Loop
from ringway.launch.keeper.noticeboard import Noticeboard
from ringway.launch.keeper.relay import Relay
from ringway.launch.keeper.starter import CannotStart, Starter
from ringway.launch.messages import Ending, Report, Start
from ringway.wire import RankEnded

# In seconds:
NOTICE_GRACE = 2.0  # for ranks to notice that one has failed, and to end by themselves
TERM_GRACE = 1.0  # from the SIGTERM that follows to SIGKILL
STOP_GRACE = 3.0  # from the user's signal to SIGKILL
LEFTOVER_PAUSE = 0.1  # for helpers such as `tee` to finish after their rank
LEFTOVER_GRACE = 0.5  # from their SIGTERM to SIGKILL


class Supervisor:
    def __init__(self, loop: Loop, relay: Relay, start: Start, stdin: int | None) -> None:
        self._loop = loop
        self._noticeboard = Noticeboard(loop, start.job)
        self._starter = Starter(start, relay, stdin)
        self._unstarted = deque(range(start.size))
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # by pid
        self._endings: list[Ending] = []
        self._signal: int | None = None
        self._refusal: str | None = None
        self._forced = False  # the ranks have been told to end
        self._ranks_gone = False
        self._all_gone = False
        self._next_step: tuple[float, Callback] | None = None
        self._suspended_at: float | None = None

        numbers = [signal.SIGCHLD, signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, ranks inherit that
            numbers.append(signal.SIGHUP)
        loop.on_signals(numbers, self._on_signal)

    def run(self) -> Report:
        while not self._all_gone:
            if self._suspended_at is not None:
                self._loop.turn()
            elif self._unstarted:
                self._start_rank()  # one a turn, since a crowded machine takes seconds for all
                self._loop.turn(0)
            elif self._next_step is None:
                self._loop.turn()
            else:
                self._await_step(*self._next_step)
            self._reap()
        return Report(self._endings, self._noticeboard.blame(), self._signal, self._refusal)

    def stop(self, number: int) -> None:
        """End the job with this signal. Once it is ending, only SIGKILL changes anything."""
        self._signal = self._signal or number
        self.resume()
        if not self._ranks_gone and (not self._forced or number == signal.SIGKILL):
            self._force(number, STOP_GRACE)

    def suspend(self) -> None:
        if self._suspended_at is None:
            self._suspended_at = time.monotonic()
            processes.freeze(processes.descendants)

    def resume(self) -> None:
        if self._suspended_at is not None:
            if self._next_step is not None:
                due, step = self._next_step
                self._schedule(due - self._suspended_at, step)
            self._suspended_at = None
            processes.send(processes.descendants(), signal.SIGCONT)

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGCHLD:  # which only has to wake the loop
            self.stop(number)

    def _schedule(self, delay: float, step: Callback) -> None:
        self._next_step = (time.monotonic() + delay, step)

    def _await_step(self, due: float, step: Callback) -> None:
        if (remaining := due - time.monotonic()) > 0:
            self._loop.turn(remaining)
        else:
            self._next_step = None
            step()

    def _start_rank(self) -> None:
        rank = self._unstarted.popleft()
        try:
            process = self._starter.start(rank)
        except CannotStart as error:
            self._refusal = str(error)
            self._force(signal.SIGTERM, TERM_GRACE)
        else:
            self._running[process.pid] = (rank, process)

    def _reap(self) -> None:
        has_children = True
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if pid in self._running:
                    self._record(pid, os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            has_children = False

        if self._running or self._unstarted:
            return
        if not has_children:  # and so, for a subreaper, no descendants
            self._all_gone = True
        elif not self._ranks_gone:
            self._schedule(LEFTOVER_PAUSE, self._terminate_leftovers)
        self._ranks_gone = True

    def _record(self, pid: int, status: int) -> None:
        rank, process = self._running.pop(pid)
        process.returncode = status  # or Popen would try to reap it again
        ending = Ending(rank, status, self._forced)
        self._endings.append(ending)
        self._noticeboard.post(RankEnded(rank, ending.how))
        if ending.failed and self._next_step is None:
            self._schedule(NOTICE_GRACE, lambda: self._force(signal.SIGTERM, TERM_GRACE))

    def _force(self, number: int, grace: float) -> None:
        """Signal the ranks, and kill them after `grace`."""
        self._forced = True
        self._unstarted.clear()
        if number == signal.SIGKILL:
            # Not yet their children: multiprocessing's tracker, for one, has files to remove.
            processes.send(self._running, number)
            return
        targets = [-pid if os.getpgid(pid) == pid else pid for pid in self._running]
        processes.send(targets, number)
        processes.send(targets, signal.SIGCONT)  # a stopped process would not act on it
        self._schedule(grace, lambda: self._force(signal.SIGKILL, 0))

    def _terminate_leftovers(self) -> None:
        leftovers = processes.send(processes.descendants(), signal.SIGTERM)
        processes.send(leftovers, signal.SIGCONT)
        self._schedule(LEFTOVER_GRACE, self._kill_leftovers)

    def _kill_leftovers(self) -> None:
        processes.kill(processes.descendants)
        self._all_gone = True
