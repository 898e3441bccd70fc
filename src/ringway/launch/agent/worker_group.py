"""The life of one job on this host, from its first rank's start until no process of it is left.

It records what happens, and leaves it to the owner to judge whether the job succeeded.
"""

import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ringway.control import messages
from ringway.control.loop import Loop, Timers
from ringway.errors import name_ranks
from ringway.launch import processes
from ringway.launch.agent.broadcasts import Broadcasts
from ringway.launch.agent.children import Children
from ringway.launch.agent.notifier import Notifier, protect_ranks
from ringway.launch.agent.output import OutputReader
from ringway.launch.agent.rank_server import RankServer
from ringway.launch.agent.restarts import LocalBudget, RestartBudget, RestartManager
from ringway.launch.agent.spawn import SpawnError
from ringway.launch.agent.starter import Starter
from ringway.launch.agent.terminate import NOTICE_GRACE, TERM_GRACE, Terminator
from ringway.launch.agent.workers import Worker, WorkerTable
from ringway.launch.messages import (
    Allocated,
    Allocation,
    AllocationFailed,
    GpuFailed,
    JobWarning,
    MonitorEvent,
    NodeStatus,
    Notification,
    RankExit,
    Reallocated,
    Report,
    Start,
)

if TYPE_CHECKING:
    from ringway.launch.agent.gpu_monitor_client import GpuMonitorClient

# In seconds:
_CARD_RETRY = 0.05
_HINT_AFTER = 3.0  # from Ctrl-C or a failure's SIGTERM until the user hears what the job waits for
_ORPHAN_RETRY = 0.02


class PeerAgents(NamedTuple):
    """The way to the agents of the job's other nodes."""

    tell: Callable[[Notification | RankExit], None]
    restarts: RestartBudget


class WorkerGroup:
    """Call `advance` after each turn of the loop, until it is `over`."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        relay: OutputReader,
        start: Start,
        stdin: int | None,
        warn: Callable[[JobWarning], None],
        company: PeerAgents | None = None,
    ) -> None:
        self.done = False
        self._children = children
        self._relay = relay
        self._start = start
        self._warn = warn
        self._timers = Timers(loop)
        self._where = f"on {start.node.name}, " if start.node else ""
        self._tell, pool = company or PeerAgents(lambda news: None, LocalBudget(start.restarts))
        self._roster = WorkerTable(start.rank_range.count, start.rank_range.first)
        if company is not None:
            self._roster.elsewhere = NodeStatus.initial()
        self._ender = Terminator(self._timers, self._roster, children.of_job)
        self._broadcasts = Broadcasts(children, self._timers)
        self._notifier = Notifier(self._roster, self._timers, self._broadcasts)
        protect_ranks(start.command)
        self._rank_server = RankServer(
            loop, start.job, self._roster, self._on_dropped, start.rank_range.node, self._tell
        )
        self._starter = Starter(start, relay, stdin)
        self._replacer = RestartManager(
            start.restarts, pool, self._roster, self._timers, self._ender, relay.print, self._launch
        )
        self._seated = False
        self._failed_cards: dict[str, str] = {}
        self._signal: int | None = None
        self._refusal: str | None = None
        self._failing = False  # the ranks are in their grace after a failure
        self._winding_up = False  # only dropped ranks and replacements are left
        self._forced = False  # the ranks have been told to end
        self._signalling = False  # but they may not have had the signal yet
        self._ranks_gone = False

        self._gpu_monitor: GpuMonitorClient[MonitorEvent] | None = None
        if start.gpus is None:
            self._seat(None)
        elif start.gpus.per_rank == 0:
            self._seat([Allocation(())] * start.rank_range.count)
        else:
            self._timers.call_later(0, lambda: self._post_gpu_monitor(loop))

    def advance(self) -> None:
        if self._roster.unstarted or self._signalling:
            return
        # While other nodes work, a rank of ours may yet be replaced.
        if self._roster.running or (self._roster.elsewhere.busy and not self._forced):
            if self._start.survive and not self._forced:
                self._review()
            return
        if not self._ranks_gone:
            self._ranks_gone = True
            self._replacer.close()
            self._broadcasts.close()
            if self._gpu_monitor is not None:
                self._gpu_monitor.close()
            self._ender.sweep_all(then=lambda: setattr(self, "done", True))
        self.done |= not self._children.any

    def standing(self) -> NodeStatus:
        return replace(self._roster.standing(), failing=self._failing)

    def hear(self, news: Notification | NodeStatus) -> None:
        """From the job's other nodes."""
        if isinstance(news, NodeStatus):
            self._roster.elsewhere = news
            if news.failing:
                self._fail()
        else:
            self._rank_server.hear(news)

    def finish(self) -> Report:
        self._timers.close()
        self._rank_server.catch_up()
        self._rank_server.close()
        return Report(
            [worker.ending() for worker in self._roster.ended],
            self._roster.blame,
            self._signal,
            self._refusal,
            self._roster.called_init,
            self._roster.failed_before_init,
            self._failed_cards,
        )

    def stop(self, number: int) -> None:
        """End the job with this signal. After the first, only SIGKILL changes anything."""
        is_first, self._signal = self._signal is None, self._signal or number
        self.resume()
        if number == signal.SIGKILL:
            self._start_no_more()
            self._ender.end_grace()
        elif is_first:
            self._start_no_more()
            self._signalling = True
            for worker in self._roster.running:
                worker.forced = True
            self._broadcasts.check(number, partial(self._pass_on, number))

    def notify(self, number: int) -> None:
        """Pass SIGUSR1 or SIGUSR2 on to the ranks."""
        self._notifier.notify(number)

    def suspend(self) -> None:
        self._timers.pause()
        processes.freeze(self._children.of_job)

    def resume(self) -> None:
        if self._timers.paused:
            self._timers.resume()
            processes.send(self._children.of_job(), signal.SIGCONT)

    def _pass_on(self, number: int, was_broadcast: bool) -> None:
        self._signalling = False
        self._ender.ask(self._roster.workers.values(), number, delivered=was_broadcast)
        self._timers.call_later(self._start.grace, self._name_overdue)
        self._ender.begin_grace(self._start.grace)
        if number == signal.SIGINT and self._start.grace > _HINT_AFTER:
            hint = f"the ranks have {self._start.grace:g} s to end; Ctrl-C again kills them now."
            self._timers.call_later(
                _HINT_AFTER, lambda: self._relay.print(f"ringway: {self._where}{hint}")
            )

    def _name_overdue(self) -> None:
        if self._start.grace and (ranks := [worker.rank for worker in self._roster.running]):
            self._relay.print(
                f"ringway: {self._where}killing {name_ranks(ranks)} after the grace period of "
                f"{self._start.grace:g} s (--grace)."
            )

    # Starting

    def _seat(self, seats: list[Allocation] | None) -> None:
        self._seated = True
        self._starter.seat(seats)
        self._timers.call_later(0, self._start_next)

    def _start_next(self) -> None:
        """One rank a turn, since a crowded machine takes seconds for all."""
        if self._roster.unstarted:
            try:
                self._launch(self._roster.unstarted.popleft(), 0, None)
            except SpawnError as error:
                self._refuse(str(error))
            else:
                self._timers.call_later(0, self._start_next)

    def _launch(self, rank: int, number: int, seat: Allocation | None) -> None:
        process, seat = self._starter.start(rank, number, seat)
        worker = Worker(rank, number, process.pid, seat, joined=number == 0)
        self._roster.add(worker)
        self._children.watch(process, lambda status: self._on_exit(worker, status))

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._force()

    # Failures

    def _on_exit(self, worker: Worker, status: int) -> None:
        self._roster.end(worker, status)
        ending = worker.ending()
        self._tell(ending)
        self._rank_server.catch_up()  # on what it and the others had said by then
        if worker.number == 0:  # only those are awaited while the first world forms
            blamed = self._roster.blame.get(worker.rank, ())
            self._rank_server.post_ending(messages.RankEnded(worker.rank, ending.how, blamed))
        if not self._start.survive:
            if ending.failed:
                self._fail()
            return
        self._rank_server.post_waiting()
        if self._roster.failed_before_init:
            self._replacer.close()
        self._vouch(worker)
        if ending.failed or worker.dropped:
            self._ender.sweep_group(worker, then=lambda: self._replacer.release(worker))
        if ending.failed:
            self._replacer.mourn(worker, ending.how)

    def _vouch(self, worker: Worker) -> None:
        """Tell the job of a rank's end. If it was a wrapper, the program must have ended too."""
        if processes.send(worker.engines, 0):
            self._timers.call_later(_ORPHAN_RETRY, lambda: self._vouch(worker))
        elif worker.engines:
            self._rank_server.post_death(worker)

    def _on_dropped(self, worker: Worker, reason: str) -> None:
        if self._start.survive and not worker.dropped:
            worker.dropped = True
            self._replacer.mourn_soon(worker, reason)

    def _review(self) -> None:
        """Under --survive: end those whom the job has no more use for."""
        if self._roster.failed_before_init:
            self._replacer.close()
            self._fail()
        elif self._roster.at_work:
            self._winding_up = False
            return
        elif not self._winding_up:
            self._winding_up = True
            self._timers.call_later(NOTICE_GRACE, self._end_stragglers)
        idle = [worker for worker in self._roster.running if not (worker.joined or worker.admitted)]
        self._ender.force([worker for worker in idle if not worker.forced], signal.SIGKILL)

    def _end_stragglers(self) -> None:
        if not self._roster.at_work and not self._forced:  # a newcomer may have turned up
            self._force()

    def _fail(self) -> None:
        if not self._failing:
            self._failing = True
            self._timers.call_later(NOTICE_GRACE, self._end_survivors)

    def _end_survivors(self) -> None:
        if not self._forced:
            self._start_no_more()
            self._ender.end_after_failure(self._start.grace)
            if self._start.grace > _HINT_AFTER:
                self._timers.call_later(_HINT_AFTER, self._name_awaited)

    def _name_awaited(self) -> None:
        ranks = [worker.rank for worker in self._roster.running]
        if ranks or self._children.of_job():
            whom = name_ranks(ranks) if ranks else "the processes that the ranks started"
            self._relay.print(
                f"ringway: {self._where}the job has failed; waiting up to "
                f"{self._start.grace - _HINT_AFTER:g} s for {whom} to end (--grace)."
            )

    def _force(self) -> None:
        """End ranks that have no work to save."""
        self._start_no_more()
        self._ender.force(self._roster.running)

    def _start_no_more(self) -> None:
        self._forced = True
        self._roster.unstarted.clear()
        self._replacer.close()

    # GPUs

    def _post_gpu_monitor(self, loop: Loop) -> None:
        from ringway.launch.agent.gpu_monitor_client import GpuMonitorClient

        try:
            self._gpu_monitor = GpuMonitorClient(
                loop,
                self._children,
                "ringway.launch.agent.gpu_monitor",
                MonitorEvent,
                self._on_finding,
                self._on_blind,
            )
        except OSError as error:
            self._on_blind(f"cannot start: {error.strerror}")
        else:
            self._gpu_monitor.send(self._start)

    def _on_finding(self, finding: MonitorEvent) -> None:
        match finding:
            case Allocated(seats, concerns):
                for concern in concerns:
                    self._warn(JobWarning(self._where + concern))
                self._seat(seats)
                assert self._gpu_monitor is not None
                if seats is None:
                    self._gpu_monitor.close()
                else:
                    self._replacer.ask_for_seat = self._gpu_monitor.send
            case AllocationFailed(reason):
                self._refuse(reason)
            case JobWarning(text):
                self._relay.print(f"warning: {self._where}{text}")
            case GpuFailed():
                self._evict(finding)
            case Reallocated(rank, seat, reason):
                self._replacer.reseated(rank, seat, reason)

    def _on_blind(self, how: str) -> None:
        if not self._seated:
            self._refuse(f"cannot choose GPUs: the health monitor {how}")
        else:
            self._on_finding(JobWarning(f"the health monitor {how}; the job goes on unwatched"))
            self._replacer.lose_gpu_monitor()

    def _evict(self, failure: GpuFailed) -> None:
        self._failed_cards[failure.gpu] = failure.reason
        if self._roster.unstarted or self._replacer.starting:  # the card's holder may be among them
            self._timers.call_later(_CARD_RETRY, lambda: self._evict(failure))
            return
        for worker in list(self._roster.running):
            if (
                worker.seat
                and failure.gpu in worker.seat.gpus
                and not (worker.unfit or worker.forced)
            ):
                worker.unfit = f"{failure.gpu} {failure.reason}"
                self._rank_server.post_loss(
                    messages.Evict(worker.rank, worker.number, worker.unfit)
                )
                # Under --survive, the other ranks and a replacement may be waiting for its end.
                self._ender.force_soon(
                    worker, TERM_GRACE if self._start.survive else self._start.grace
                )
                if self._start.survive:
                    worker.dropped = True
                    self._rank_server.post_waiting()
                    self._replacer.mourn(worker, f"was evicted: {worker.unfit}")
