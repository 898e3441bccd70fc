"""The life of one job on this host, from its first rank's start until no process of it is left.

It records what happens, and leaves it to the owner to judge whether the job succeeded.
"""

import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ringway.control import messages
from ringway.control.loop import Loop
from ringway.control.timers import Timers
from ringway.errors import name_ranks
from ringway.launch import processes
from ringway.launch.agent.broadcasts import Broadcasts
from ringway.launch.agent.children import Children
from ringway.launch.agent.notifier import Notifier, protect_ranks
from ringway.launch.agent.output import Relay
from ringway.launch.agent.rank_server import Noticeboard
from ringway.launch.agent.restarts import Pool, Replacer, Restarts
from ringway.launch.agent.spawn import CannotStart
from ringway.launch.agent.starter import Starter
from ringway.launch.agent.terminate import NOTICE_GRACE, TERM_GRACE, Ender
from ringway.launch.agent.workers import Life, Roster
from ringway.launch.messages import (
    CardFailed,
    Concern,
    Ending,
    Finding,
    Refused,
    Report,
    Reseated,
    Seat,
    Seated,
    Standing,
    Start,
)
from ringway.launch.shares import Bulletin

if TYPE_CHECKING:
    from ringway.launch.agent.gpu_monitor_client import SentryPost

# In seconds:
_CARD_RETRY = 0.05
_HINT_AFTER = 3.0  # from Ctrl-C or a failure's SIGTERM until the user hears what the job waits for
_ORPHAN_RETRY = 0.02


class Company(NamedTuple):
    """The way to the keepers of the job's other nodes."""

    tell: Callable[[Bulletin | Ending], None]
    restarts: Pool


class Supervisor:
    """Call `advance` after each turn of the loop, and within `patience()`, until it is `over`."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        relay: Relay,
        start: Start,
        stdin: int | None,
        warn: Callable[[Concern], None],
        company: Company | None = None,
    ) -> None:
        self.over = False
        self._children = children
        self._relay = relay
        self._start = start
        self._warn = warn
        self._timers = Timers()
        self._where = f"on {start.posting.name}, " if start.posting else ""
        self._tell, pool = company or Company(lambda news: None, Restarts(start.restarts))
        self._roster = Roster(start.share.count, start.share.first)
        if company is not None:
            self._roster.elsewhere = Standing.at_first()
        self._ender = Ender(self._timers, self._roster, children.of_job)
        self._broadcasts = Broadcasts(children, self._timers)
        self._notifier = Notifier(self._roster, self._timers, self._broadcasts)
        protect_ranks(start.command)
        self._noticeboard = Noticeboard(
            loop, start.job, self._roster, self._on_dropped, start.share.node, self._tell
        )
        self._starter = Starter(start, relay, stdin)
        self._replacer = Replacer(
            start.restarts, pool, self._roster, self._timers, self._ender, relay.say, self._launch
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

        self._sentry: SentryPost[Finding] | None = None
        if start.gpus is None:
            self._seat(None)
        elif start.gpus.per_rank == 0:
            self._seat([Seat(())] * start.share.count)
        else:
            self._timers.after(0, lambda: self._post_sentry(loop))

    def patience(self) -> float | None:
        return self._timers.remaining()

    def advance(self) -> None:
        self._timers.run_next()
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
            if self._sentry is not None:
                self._sentry.close()
            self._ender.sweep_all(then=lambda: setattr(self, "over", True))
        self.over |= not self._children.any

    def standing(self) -> Standing:
        return replace(self._roster.standing(), failing=self._failing)

    def hear(self, news: Bulletin | Standing) -> None:
        """From the job's other nodes."""
        if isinstance(news, Standing):
            self._roster.elsewhere = news
            if news.failing:
                self._fail()
        else:
            self._noticeboard.hear(news)

    def finish(self) -> Report:
        self._noticeboard.catch_up()
        self._noticeboard.close()
        return Report(
            [life.ending() for life in self._roster.ended],
            self._roster.blame,
            self._signal,
            self._refusal,
            self._roster.called_init,
            self._roster.stillborn,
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
            for life in self._roster.running:
                life.forced = True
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
        self._ender.ask(self._roster.lives.values(), number, delivered=was_broadcast)
        self._timers.after(self._start.grace, self._name_overdue)
        self._ender.begin_grace(self._start.grace)
        if number == signal.SIGINT and self._start.grace > _HINT_AFTER:
            hint = f"the ranks have {self._start.grace:g} s to end; Ctrl-C again kills them now."
            self._timers.after(
                _HINT_AFTER, lambda: self._relay.say(f"ringway: {self._where}{hint}")
            )

    def _name_overdue(self) -> None:
        if self._start.grace and (ranks := [life.rank for life in self._roster.running]):
            self._relay.say(
                f"ringway: {self._where}killing {name_ranks(ranks)} after the grace period of "
                f"{self._start.grace:g} s (--grace)."
            )

    # Starting

    def _seat(self, seats: list[Seat] | None) -> None:
        self._seated = True
        self._starter.seat(seats)
        self._timers.after(0, self._start_next)

    def _start_next(self) -> None:
        """One rank a turn, since a crowded machine takes seconds for all."""
        if self._roster.unstarted:
            try:
                self._launch(self._roster.unstarted.popleft(), 0, None)
            except CannotStart as error:
                self._refuse(str(error))
            else:
                self._timers.after(0, self._start_next)

    def _launch(self, rank: int, number: int, seat: Seat | None) -> None:
        process, seat = self._starter.start(rank, number, seat)
        life = Life(rank, number, process.pid, seat, joined=number == 0)
        self._roster.add(life)
        self._children.watch(process, lambda status: self._on_exit(life, status))

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._force()

    # Failures

    def _on_exit(self, life: Life, status: int) -> None:
        self._roster.end(life, status)
        ending = life.ending()
        self._tell(ending)
        self._noticeboard.catch_up()  # on what it and the others had said by then
        if life.number == 0:  # only those are awaited while the first world forms
            blamed = self._roster.blame.get(life.rank, ())
            self._noticeboard.post_ending(messages.RankEnded(life.rank, ending.how, blamed))
        if not self._start.survive:
            if ending.failed:
                self._fail()
            return
        self._noticeboard.post_waiting()
        if self._roster.stillborn:
            self._replacer.close()
        self._vouch(life)
        if ending.failed or life.dropped:
            self._ender.sweep_group(life, then=lambda: self._replacer.release(life))
        if ending.failed:
            self._replacer.mourn(life, ending.how)

    def _vouch(self, life: Life) -> None:
        """Tell the job of a rank's end. If it was a wrapper, the program must have ended too."""
        if processes.send(life.engines, 0):
            self._timers.after(_ORPHAN_RETRY, lambda: self._vouch(life))
        elif life.engines:
            self._noticeboard.post_death(life)

    def _on_dropped(self, life: Life, reason: str) -> None:
        if self._start.survive and not life.dropped:
            life.dropped = True
            self._replacer.mourn_soon(life, reason)

    def _review(self) -> None:
        """Under --survive: end those whom the job has no more use for."""
        if self._roster.stillborn:
            self._replacer.close()
            self._fail()
        elif self._roster.at_work:
            self._winding_up = False
            return
        elif not self._winding_up:
            self._winding_up = True
            self._timers.after(NOTICE_GRACE, self._end_stragglers)
        idle = [life for life in self._roster.running if not (life.joined or life.admitted)]
        self._ender.force([life for life in idle if not life.forced], signal.SIGKILL)

    def _end_stragglers(self) -> None:
        if not self._roster.at_work and not self._forced:  # a newcomer may have turned up
            self._force()

    def _fail(self) -> None:
        if not self._failing:
            self._failing = True
            self._timers.after(NOTICE_GRACE, self._end_survivors)

    def _end_survivors(self) -> None:
        if not self._forced:
            self._start_no_more()
            self._ender.end_after_failure(self._start.grace)
            if self._start.grace > _HINT_AFTER:
                self._timers.after(_HINT_AFTER, self._name_awaited)

    def _name_awaited(self) -> None:
        ranks = [life.rank for life in self._roster.running]
        if ranks or self._children.of_job():
            whom = name_ranks(ranks) if ranks else "the processes that the ranks started"
            self._relay.say(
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

    def _post_sentry(self, loop: Loop) -> None:
        from ringway.launch.agent.gpu_monitor_client import SentryPost

        try:
            self._sentry = SentryPost(
                loop,
                self._children,
                "ringway.launch.agent.gpu_monitor",
                Finding,
                self._on_finding,
                self._on_blind,
            )
        except OSError as error:
            self._on_blind(f"cannot start: {error.strerror}")
        else:
            self._sentry.send(self._start)

    def _on_finding(self, finding: Finding) -> None:
        match finding:
            case Seated(seats, concerns):
                for concern in concerns:
                    self._warn(Concern(self._where + concern))
                self._seat(seats)
                assert self._sentry is not None
                if seats is None:
                    self._sentry.close()
                else:
                    self._replacer.ask_for_seat = self._sentry.send
            case Refused(reason):
                self._refuse(reason)
            case Concern(text):
                self._relay.say(f"warning: {self._where}{text}")
            case CardFailed():
                self._evict(finding)
            case Reseated(rank, seat, reason):
                self._replacer.reseated(rank, seat, reason)

    def _on_blind(self, how: str) -> None:
        if not self._seated:
            self._refuse(f"cannot choose GPUs: the health monitor {how}")
        else:
            self._on_finding(Concern(f"the health monitor {how}; the job goes on unwatched"))
            self._replacer.lose_sentry()

    def _evict(self, failure: CardFailed) -> None:
        self._failed_cards[failure.card] = failure.reason
        if self._roster.unstarted or self._replacer.starting:  # the card's holder may be among them
            self._timers.after(_CARD_RETRY, lambda: self._evict(failure))
            return
        for life in list(self._roster.running):
            if life.seat and failure.card in life.seat.gpus and not (life.unfit or life.forced):
                life.unfit = f"{failure.card} {failure.reason}"
                self._noticeboard.post_loss(messages.Unfit(life.rank, life.number, life.unfit))
                # Under --survive, the other ranks and a replacement may be waiting for its end.
                self._ender.force_soon(
                    life, TERM_GRACE if self._start.survive else self._start.grace
                )
                if self._start.survive:
                    life.dropped = True
                    self._noticeboard.post_waiting()
                    self._replacer.mourn(life, f"was evicted: {life.unfit}")
