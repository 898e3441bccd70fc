"""The life of one attempt, from its first rank's start until no process of it is left."""

import os
import signal
import time
from collections.abc import Callable, Collection
from functools import partial

from msgspec.structs import replace

from ringway import settings
from ringway.control import messages
from ringway.control.loop import Loop, Timers
from ringway.launch import process_tags, processes
from ringway.launch.agent.children import Children
from ringway.launch.agent.rank_server import RankServer
from ringway.launch.agent.spawn import SpawnError, gpu_variables, rank_variables, spawn
from ringway.launch.agent.terminate import NOTICE_GRACE, Terminator
from ringway.launch.agent.workers import Worker, WorkerTable
from ringway.launch.messages import Notification
from ringway.launch.outcome import explain, first_cause
from ringway.launch.queue_agent import logs
from ringway.launch.queue_agent.journal import Started
from ringway.launch.queue_agent.messages import Abort, Ended, Event, Launch, Notify, Program, Result
from ringway.launch.queue_agent.scribe import Scribe

JOB_VARIABLE = settings.JOB_VARIABLE.encode()


class Run:
    """`start` it. Once its ranks are gone, `sweep` until that is done."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        log: logs.Log,
        tell: Callable[[Event], None],
        launch: Launch,
        started: Started,
        all_marks: Collection[int],
    ) -> None:
        """`all_marks` are, at any time, those of all of the agent's attempts."""
        self.launch = launch
        self.started = started
        self.timers = Timers(loop)
        self.port: int | None = None  # that the agent chose for it
        self._loop = loop
        self._children = children
        self._tell = tell
        self._marks = all_marks
        self._roster = WorkerTable(len(launch.places))
        self._ender = Terminator(self.timers, self._roster, self._find)
        self.scribe = Scribe(loop, self.timers, log, tag=self._is_gang)
        self._rank_server: RankServer | None = None
        self._stopped: tuple[Result, str] | None = None  # why the agent has ended it
        self._refused = False
        self._failing = False  # a rank has failed by itself
        self._ending = False  # its ranks have been told to end
        self._sweeping = False

    @property
    def has_ranks(self) -> bool:
        return bool(self._roster.running)

    def start(self, program: Program) -> None:
        launch, name = self.launch, self.started.name
        shared = program.environment | launch.variables | {JOB_VARIABLE: name}
        if self.port:
            shared[b"MASTER_PORT"] = b"%d" % self.port
        hands = [place.gpus for place in launch.places]
        share, size, first, node = None, len(hands), 0, 0
        if (span := launch.span) is not None:
            share, size, first, node = span.share, span.size, span.share.first, span.share.node
            shared[b"MASTER_ADDR"] = span.address.encode()
            shared.setdefault(b"MASTER_PORT", b"%d" % span.port)
        process_tags.apply(self.started.mark)
        try:
            if self._is_gang:  # a rank that is alone has nobody to hear of
                self._rank_server = RankServer(
                    self._loop, name.decode(), self._roster, lambda *_: None, node, self._post
                )
            for rank, place in enumerate(launch.places, first):
                variables = rank_variables(shared, rank, size, place.threads, share)
                variables |= gpu_variables(hands, rank - first)
                process = spawn(
                    program.command,
                    variables,
                    rank,
                    cpus=place.cpus,
                    stdin=None,  # the agent's is /dev/null
                    open_stream=partial(self.scribe.open, rank),
                    folder=program.folder,
                    umask=program.umask,
                )
                worker = Worker(rank, 0, process.pid, None)
                self._roster.add(worker)
                self._children.watch(process, partial(self._on_exit, worker))
        except (SpawnError, OSError) as error:
            self._refused = True
            self._stopped = "failed", str(error)
            self._ending = True
            self._ender.force(self._roster.running)
        finally:
            process_tags.apply(process_tags.SERVICE)
        if launch.time_limit is not None:
            reason = f"reached its time limit of {launch.time_limit:g} s"
            self.timers.call_later(launch.time_limit, lambda: self.stop("timed-out", reason))

    def stop(self, result: Result, reason: str) -> None:
        """Whatever began its end first remains the cause."""
        if self.has_ranks and not self._ending:
            # A rank often dies of a failed card before the GPU monitor has seen the failure.
            if not self._failing or result == "gpu-failed":
                self._stopped = result, reason
            self._ending = True
            self._ender.ask(self._roster.running, signal.SIGTERM)
            self._ender.begin_grace(self.launch.grace)

    def doom(self) -> None:
        """A rank has failed, here or on another machine."""
        if not self._failing:
            self._failing = True
            self.timers.call_later(NOTICE_GRACE, self._end_survivors)

    def abandon(self, reason: str) -> None:
        """Kill all of it at once, since it may be about to start elsewhere."""
        self.stop("lost", reason)
        processes.freeze(self._find)
        processes.send(self._find(), signal.SIGKILL)

    def hear(self, notification: Notification) -> None:
        if self._rank_server is not None:
            self._rank_server.hear(notification)

    def sweep(self, strays: Collection[int]) -> bool:
        """Whether nothing of it is left, given all of the agent's orphans. If not, see to that."""
        if not (strays and processes.send(filter(self._owns, strays), 0)):
            return True
        if not self._sweeping:
            self._sweeping = True
            self._ender.sweep_all(lambda: setattr(self, "_sweeping", False))
        return False

    def finish(self) -> Ended:
        if self._rank_server is not None:
            self._rank_server.catch_up()
            self._rank_server.close()
        self.scribe.close()
        result, code, reason = self._judge()
        if self.scribe.log.error:
            reason = logs.with_log_error(reason, self.scribe.log.error)
        end = Ended(
            self.launch.attempt,
            result,
            code,
            reason,
            self.started.time,
            time.time(),
            began=bool(self._roster.workers),
        )
        if self.launch.span is None or self._stopped is not None:
            return end
        endings = tuple(worker.ending() for worker in self._roster.ended)
        return replace(end, exits=endings, blame=tuple(self._roster.blame.items()))

    @property
    def _is_gang(self) -> bool:
        return len(self.launch.places) > 1 or self.launch.span is not None

    def _judge(self) -> tuple[Result, int | None, str]:
        endings = [worker.ending() for worker in self._roster.ended]
        if self._stopped is not None:
            code = next((ending.exit_code for ending in endings if ending.status), 0)
            return self._stopped[0], None if self._refused else code, self._stopped[1]
        if (cause := first_cause(endings, self._roster.blame)) is None:
            return "succeeded", 0, ""
        who = f"rank {cause.rank_exit.rank} " if self._is_gang else ""
        return "failed", cause.rank_exit.exit_code, who + explain(cause)

    def _on_exit(self, worker: Worker, status: int) -> None:
        self._roster.end(worker, status)
        if self._rank_server is not None:
            self._rank_server.post_ending(messages.RankEnded(worker.rank, worker.ending().how))
        if status and not worker.forced:
            if self.launch.span is not None and not self._failing:
                self._tell(Abort(self.launch.attempt))
            self.doom()

    def _post(self, notification: Notification) -> None:
        if self.launch.span is not None:
            self._tell(Notify(self.launch.attempt, notification))

    def _end_survivors(self) -> None:
        if not self._ending:
            self._ending = True
            self._ender.end_after_failure(self.launch.grace)

    def _find(self) -> set[int]:
        agent = os.getpid()
        return processes.trees(lambda head: head.parent == agent and self._owns(head.pid))

    def _owns(self, child: int) -> bool:
        """One of the agent's children. If it has shed its mark, weaker signs must do."""
        if (mark := process_tags.of(child)) in self._marks:
            return mark == self.started.mark
        if mark == process_tags.SERVICE or self._children.is_apart(child):
            return False
        return (
            len(self._marks) == 1  # then it is nobody else's
            or processes.group(child) in [worker.pid for worker in self._roster.ended]
            or b"%s=%s" % (JOB_VARIABLE, self.started.name) in processes.environment(child)
        )
