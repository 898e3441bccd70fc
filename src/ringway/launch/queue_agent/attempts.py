"""All of an agent's attempts: it obeys the server's orders, and tells of the ends."""

import os
import resource
import signal
import time
from collections.abc import Callable

import msgspec

from ringway import settings
from ringway.control.loop import Loop, Timers
from ringway.launch import process_tags, processes
from ringway.launch.agent.children import Children
from ringway.launch.environment import free_port, inherit
from ringway.launch.queue_agent import logs
from ringway.launch.queue_agent.journal import MemoryJournal, Started
from ringway.launch.queue_agent.messages import (
    Abort,
    Acknowledge,
    Attached,
    Attempt,
    Cancel,
    Command,
    Ended,
    Event,
    Forget,
    Launch,
    NodeResources,
    Notify,
    Program,
    Quit,
    Result,
)
from ringway.launch.queue_agent.run import JOB_VARIABLE, Run

# In seconds:
_DISK_RETRY = 1.0
_DYING = 0.05

_DESCRIPTORS_PER_RANK = 4  # two pipes; and two logs, or its connection to the rank server
_OWN_DESCRIPTORS = 64


class AttemptManager:
    """Call `advance` after each turn of the loop."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        find_orphans: Callable[[], list[int]],
        tell: Callable[[Event], None],
        *,
        journal: MemoryJournal,
        christen: Callable[[Attempt], Started],
        open_log: Callable[[Attempt], logs.Log],
    ) -> None:
        self.barred = ""  # why nothing may start
        self.quitting = False
        self.timers = Timers(loop)
        self._loop = loop
        self._children = children
        self._find_orphans = find_orphans
        self._tell = tell
        self._journal = journal
        self._christen = christen
        self._open_log = open_log
        self._taking_output = True
        self._programs: dict[int, Program] = {}
        self._runs: dict[Attempt, Run] = {}
        self._held: dict[Attempt, tuple[Launch, Program]] = {}  # until the journal has room
        self._marks: set[int] = set()
        self._ports: set[int | None] = set()
        self._ranks = 0
        self._failed_cards: dict[str, str] = {}
        self._will_retry = False
        if lost := list(self._journal.started.values()):
            self._bury(lost)

    @property
    def busy(self) -> bool:
        """Whether to exit now would lose something."""
        return bool(self._journal.started or self._held or self._journal.unsaved)

    def attach(self) -> Attached:
        self._programs.clear()
        journal = self._journal
        running = [*journal.started, *self._held]
        return Attached(os.getpid(), running, list(journal.ended.values()), journal.complete)

    def obey(self, order: Command) -> None:
        match order:
            case Launch():
                self._launch(order)
            case Acknowledge():
                self._journal.record(order)
            case Program():
                self._programs[order.job] = _with_usual_variables(order)
            case Forget(job):
                self._programs.pop(job, None)
            case Cancel(attempt):
                self._stop(attempt, "cancelled", "was cancelled")
            case Abort(attempt) if attempt in self._runs:
                self._runs[attempt].doom()
            case Notify(attempt, notification) if attempt in self._runs:
                self._runs[attempt].hear(notification)
            case Quit():
                self.quit("cancelled", "the queue was stopped")

    def quit(self, result: Result, reason: str) -> None:
        self.quitting = True
        for attempt in [*self._runs, *self._held]:
            self._stop(attempt, result, reason)

    def abandon(self, reason: str) -> None:
        self.barred = reason
        for run in self._runs.values():
            run.abandon(reason)

    def take_output(self, wanted: bool) -> None:
        if not (wanted and self._taking_output):  # a new attempt listens at first
            for run in self._runs.values():
                run.scribe.listen(wanted)
        self._taking_output = wanted

    def note_health(self, machine: NodeResources) -> None:
        self._failed_cards = {
            card.uuid: f"its GPU failed: {card.uuid} {', '.join(card.reasons)}"
            for card in machine.gpus
            if card.state == "failed"
        }
        for run in self._runs.values():
            if reason := self._card_failure(run.launch):
                run.stop("gpu-failed", reason)

    def advance(self) -> None:
        if ending := [run for run in self._runs.values() if not run.has_ranks]:
            strays = self._find_orphans() if self._children.any else []
            for run in ending:
                if run.sweep(strays):
                    self._finish(run)
        if (self._held or self._journal.behind) and not self._will_retry:
            self._will_retry = True
            self.timers.call_later(_DISK_RETRY, self._retry)

    def close(self) -> None:
        self._journal.close()

    def _launch(self, launch: Launch) -> None:
        attempt, journal = launch.attempt, self._journal
        if attempt in journal.started or attempt in journal.ended or attempt in self._held:
            return
        if self.quitting:  # the next agent will say that it never started
            return
        program = self._programs.get(attempt.job)
        if self.barred:
            self._refuse(attempt, "lost", self.barred)
        elif program is None or not program.command:
            self._refuse(attempt, "failed", "the agent was sent no program for it")
        elif len({len(place.gpus) for place in launch.places}) != 1:
            self._refuse(attempt, "failed", "it needs one or more ranks, with as many GPUs each")
        elif self._held or not self._start(launch, program):
            self._held[attempt] = launch, program

    def _start(self, launch: Launch, program: Program) -> bool:
        """False if that must wait for room on the disk."""
        if self._failed_cards and (reason := self._card_failure(launch)):
            self._refuse(launch.attempt, "gpu-failed", reason)
            return True
        started = self._christen(launch.attempt)
        if not self._journal.start(started):
            return False
        log = self._open_log(launch.attempt)
        run = Run(self._loop, self._children, log, self._tell, launch, started, self._marks)
        self._runs[launch.attempt] = run
        self._marks.add(started.mark)
        self._ranks += len(launch.places)
        _allow_descriptors(_DESCRIPTORS_PER_RANK * self._ranks + _OWN_DESCRIPTORS)
        chosen = b"MASTER_PORT" in program.environment or b"MASTER_PORT" in launch.variables
        if not chosen and launch.span is None:
            # A port that another attempt has got looks free until that one opens it.
            ports = (free_port() for _ in range(8))
            run.port = next((port for port in ports if port not in self._ports), None)
            self._ports.add(run.port)
        run.start(program)
        return True

    def _stop(self, attempt: Attempt, result: Result, reason: str) -> None:
        if attempt in self._runs:
            self._runs[attempt].stop(result, reason)
        elif self._held.pop(attempt, None):
            self._refuse(attempt, result, reason)

    def _finish(self, run: Run) -> None:
        del self._runs[run.launch.attempt]
        run.timers.close()
        self._marks.remove(run.started.mark)
        self._ports.discard(run.port)
        self._ranks -= len(run.launch.places)
        self._end(run.finish())

    def _refuse(self, attempt: Attempt, result: Result, reason: str) -> None:
        now = time.time()
        self._end(Ended(attempt, result, None, reason, now, now))

    def _end(self, ended: Ended) -> None:
        self._journal.record(ended)
        self._tell(ended)

    def _retry(self) -> None:
        self._will_retry = False
        self._journal.catch_up()
        for attempt, (launch, program) in list(self._held.items()):
            if not self._start(launch, program):
                break
            del self._held[attempt]

    def _card_failure(self, launch: Launch) -> str | None:
        cards = (card for place in launch.places for card in place.gpus)
        return next(filter(None, map(self._failed_cards.get, cards)), None)

    def _bury(self, lost: list[Started]) -> None:
        """Kill what an earlier agent has left. Until that is gone, the attempts still run."""
        theirs = {started.mark for started in lost}
        names = {b"%s=%s" % (JOB_VARIABLE, started.name) for started in lost}

        def is_theirs(process: processes.Process) -> bool:
            if (mark := process_tags.of(process.pid)) == process_tags.SERVICE:
                return False
            return mark in theirs or not names.isdisjoint(processes.environment(process.pid))

        def find() -> set[int]:  # one of those jobs may have started this agent
            return processes.trees(is_theirs) - processes.descendants() - {os.getpid()}

        processes.freeze(find)
        if processes.send(find(), signal.SIGKILL):
            self.timers.call_later(_DYING, lambda: self._bury(lost))
            return
        for started in lost:
            reason = "its agent process died, or the machine was restarted"
            self._end(Ended(started.attempt, "lost", None, reason, started.time, time.time()))


def _with_usual_variables(program: Program) -> Program:
    given = {os.fsdecode(name): os.fsdecode(text) for name, text in program.environment.items()}
    usual = inherit(given, {settings.INCARNATION_VARIABLE: "0"})
    environment = {os.fsencode(name): os.fsencode(text) for name, text in usual.items()}
    return msgspec.structs.replace(program, environment=environment)


def _allow_descriptors(needed: int) -> None:
    """Only once it is needed, since the ranks inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < min(needed, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, hard), hard))
