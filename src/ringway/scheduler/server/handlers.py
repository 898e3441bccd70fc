"""What the server does about each request. An answer waits for the commit that makes it true."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ringway.control.loop import Loop
from ringway.scheduler import backend_config, protocol
from ringway.scheduler.protocol import Done, Failed, Ref, Request, Stalled
from ringway.scheduler.records import QueueError, RefusedError, ServerStatus, State
from ringway.scheduler.server import explaining
from ringway.scheduler.server.connections import ClientConnection, ClientConnections
from ringway.scheduler.server.dispatch import Dispatcher
from ringway.scheduler.server.providers import NodeProvider
from ringway.scheduler.state_dir import StateDir


class RequestHandler:
    def __init__(
        self, home: StateDir, loop: Loop, dispatcher: Dispatcher, source: NodeProvider
    ) -> None:
        self.callers = ClientConnections(loop, self._serve)
        self.stop: protocol.Stop | None = None  # once it has been asked for
        self.trouble = ""  # why the last commit failed
        self._home = home
        self._dispatcher = dispatcher
        self._ledger = dispatcher.ledger
        self._pool = dispatcher.pool
        self._source = source
        self._started = time.time()
        self._held: list[Callable[[], None]] = []  # until this turn's commit
        self._waiters: dict[ClientConnection, str] = {}  # with the last stall that each was told of
        self._stoppers: list[ClientConnection] = []

    def after_commit(self, trouble: str) -> None:
        self.trouble = trouble
        held, self._held = self._held, []
        for answer in held:
            answer()
        if trouble and self.stop is not None and self.stop.cancel:
            # If we left now, the next server would run the jobs that have just been cancelled.
            self.stop = None
            reason = f"the jobs are cancelled, but the server stays to record that: {trouble}"
            while self._stoppers:
                self.callers.answer(self._stoppers.pop(), Failed(reason))

    def do_chores(self) -> None:
        self.callers.drop_stalled()
        if stall := self.trouble or self._source.outage:
            for caller in [caller for caller, told in self._waiters.items() if told != stall]:
                self._waiters[caller] = stall
                self.callers.tell(caller, Stalled(stall))

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Those who asked for the stop are answered once the body has let go of everything."""
        last = self._status()
        if self._stoppers:  # after a mere signal, as at a shutdown, the next look replaces us
            self._home.socket.unlink(missing_ok=True)  # before any waiter sees us go
        self.callers.listen(None)
        self.callers.ignore_requests()
        yield
        for caller in self._stoppers:
            self.callers.answer(caller, Done(status=last))

    def _serve(self, caller: ClientConnection, request: Request) -> None:
        try:
            self._obey(caller, request)
        except Exception as error:  # one bad request must not take the queue from everybody
            if not isinstance(error, QueueError):
                log(traceback.format_exc())
                error = QueueError(f"the server met {error!r}; see {self._home.log}")
            self.callers.answer(caller, Failed.by(error))

    def _obey(self, caller: ClientConnection, request: Request) -> None:
        match request:
            case protocol.Submit():
                self._answer(caller, self._submit(request))
            case protocol.Wait(refs):
                self._wait(caller, refs)
            case protocol.Cancel(refs):
                done = Done(self._dispatcher.cancel(refs))
                self._answer(caller, done, unless="the job is cancelled, but that is not on record")
            case protocol.Why(ref):  # of this turn's round, and not the last
                self._held.append(lambda: self.callers.answer(caller, Done(text=self._why(ref))))
            case protocol.Prioritize(job, priority):
                self._ledger.set_priority(job, priority)
                self._answer(caller, Done())
            case protocol.Prune(jobs):
                self._ledger.prune(jobs)
                self._answer(caller, Done())
            case protocol.Configure():
                self._configure(request)
                self._answer(caller, Done(status=self._status()))
            case protocol.Status():
                self._answer(caller, Done(status=self._status()))
                return
            case protocol.Stop():
                self._stop(caller, request)
        self._pool.changed = True

    def _answer(self, caller: ClientConnection, done: Done, unless: str = "") -> None:
        """After this turn's commit. If that fails, the answer is `unless`, where one is given."""

        def send() -> None:
            failed = unless and self.trouble
            self.callers.answer(caller, Failed(f"{unless} yet: {self.trouble}") if failed else done)

        self._held.append(send)

    def _submit(self, job: protocol.Submit) -> Done:
        if self.stop is not None and self.stop.cancel:
            raise QueueError("the server is stopping, and cancels all jobs")
        try:
            id, misfit = self._dispatcher.submit(job, may_grow=not self._source.is_complete)
        except RefusedError:
            raise
        except QueueError as error:
            raise QueueError(f"the job was not queued: {error}") from error
        return Done(id, misfit if self._pool.workers else "; ".join(self._source.problems()))

    def _wait(self, caller: ClientConnection, refs: list[Ref]) -> None:
        pending = {ref for ref in refs if self._ledger.is_open(ref)}

        def answer_if_over() -> None:
            if not pending:
                self._answer(caller, Done(), unless="the job has ended, but that is not on record")

        def ended(ref: Ref, state: State) -> None:
            pending.discard(ref)
            answer_if_over()

        def hang_up() -> None:
            del self._waiters[caller]
            for ref in pending:
                self._ledger.unwatch(ref, ended)

        for ref in pending:
            self._ledger.watch(ref, ended)
        self._waiters[caller], caller.on_hang_up = "", hang_up
        answer_if_over()

    def _why(self, ref: Ref) -> str:
        """Completes "job 17 ...". Empty if it has ended."""
        if self.trouble:
            return f"cannot change its state while nothing can be recorded: {self.trouble}"
        if not self._ledger.is_open(ref):
            return ""
        entry = self._ledger.entries[ref[0]]
        return explaining.why(entry, ref[1], self._pool, self._source.problems())

    def _configure(self, request: protocol.Configure) -> None:
        pool = self._pool
        groups = ({} if request.detect else pool.engine.groups) | request.groups
        if (engine := replace(pool.engine, groups=groups)) != pool.engine:
            backend_config.save(self._home, engine)
            pool.engine = engine
        pool.configure(({} if request.detect else pool.by_hand) | request.amounts)

    def _stop(self, caller: ClientConnection, request: protocol.Stop) -> None:
        if request.cancel:
            self._dispatcher.cancel([(job, None) for job in self._ledger.entries])
        elif request.requeue:
            self._dispatcher.interrupt()
        elif count := self._pool.running_on_nodes():
            raise RefusedError(
                f"the cluster's nodes run {count} task{'s' * (count > 1)}, which would end "
                "with the server; wait, or give `server stop` --requeue or --cancel"
            )
        self.stop = request
        self._stoppers.append(caller)

    def _status(self) -> ServerStatus:
        problems = [self.trouble, *self._source.problems()]
        return explaining.status(self._home, self._started, self._ledger, self._pool, problems)


def log(text: str) -> None:
    with suppress(OSError):  # the disk may be full
        print(time.strftime("%F %T"), text, file=sys.stderr, flush=True)
