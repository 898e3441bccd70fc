"""The program of a queue's agent on a cluster's node. Its standard input leads to the server.

It has no folder: output goes straight to the server, and its jobs end when its stream does. It may
run jobs only while it holds a *lease*, which lasts from the sending of a `LeaseRequest` that the server
has answered. So a server that has stopped answering knows by when the jobs are gone.
"""

import hmac
import os
import signal
import time
from functools import partial

from ringway import linux
from ringway.control import framing
from ringway.control.connection import SendBuffer
from ringway.control.loop import Loop
from ringway.launch import process_tags
from ringway.launch.agent.children import Children
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS
from ringway.launch.messages import signal_name
from ringway.launch.queue_agent import daemon, orphans
from ringway.launch.queue_agent.attempts import AttemptManager
from ringway.launch.queue_agent.journal import MemoryJournal, Started
from ringway.launch.queue_agent.lookout import QueueGpuMonitorClient
from ringway.launch.queue_agent.messages import (
    LOG_CHUNK,
    RENEWALS_PER_LEASE,
    Attempt,
    Command,
    Event,
    InitRemote,
    LeaseGrant,
    LeaseRequest,
    Leaving,
    LogText,
    NodeResources,
)

_BACKLOG = 1 << 18  # bytes that may wait for the server before the ranks must; a pulse waits too


class RemoteLog:
    """An attempt's log, which the server keeps."""

    error = ""

    def __init__(self, outbox: SendBuffer, attempt: Attempt) -> None:
        self._outbox = outbox
        self._attempt = attempt

    def write(self, stream: int, data: bytes) -> None:
        for first in range(0, len(data), LOG_CHUNK):
            self._outbox.send(LogText(self._attempt, stream, data[first : first + LOG_CHUNK]))

    def close(self) -> None:
        pass


class RemoteQueueAgent:
    def __init__(
        self,
        server: framing.Channel[InitRemote | Command],
        terms: InitRemote,
        reaper: orphans.OrphanReaper,
    ) -> None:
        self._server = server
        self._lease = terms.lease
        self._expiry: float | None = None  # while it holds a lease
        self._connected = True
        self._loop = loop = Loop()
        self._children = Children()
        self._outbox = SendBuffer(loop, server.socket)
        christen, notes = partial(_christen, terms.secret), MemoryJournal()
        for attempt in terms.leftovers:
            notes.start(christen(attempt))
        self._service = service = AttemptManager(
            loop,
            self._children,
            reaper.orphans,
            self._tell,
            journal=notes,
            christen=christen,
            open_log=partial(RemoteLog, self._outbox),
        )
        self._gpu_monitor = QueueGpuMonitorClient(
            loop, self._children, service.timers, self._on_change
        )
        server.socket.setblocking(False)
        loop.on_readable(server.fileno(), self._hear)
        loop.on_signals([signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS], self._on_signal)
        self._pulse()
        self._tell(service.attach())

    def serve(self) -> None:
        service = self._service
        while service.busy or not service.quitting or (self._connected and self._outbox.backlog):
            self._loop.run_once()
            self._check_lease()
            service.advance()
            self._outbox.flush()
            service.take_output(self._outbox.backlog < _BACKLOG)
        self._gpu_monitor.close()

    def _pulse(self) -> None:
        self._tell(LeaseRequest(_now()))
        self._service.timers.call_later(self._lease / RENEWALS_PER_LEASE, self._pulse)

    def _check_lease(self) -> None:
        if self._expiry is not None and _now() >= self._expiry:
            self._expiry = None
            self._service.abandon(f"its agent had not heard from the server for {self._lease:g} s")

    def _hear(self) -> None:
        try:
            orders = self._server.receive_ready()
        except BlockingIOError:
            return
        except (EOFError, OSError):
            self._connected = False
            self._loop.on_readable(self._server.fileno(), None)
            self._service.quit("lost", "its server has gone")
            return
        for order in orders:
            if isinstance(order, LeaseGrant):
                if _now() < order.time + self._lease:
                    self._expiry = order.time + self._lease
                    self._service.barred = ""
            elif not isinstance(order, InitRemote):
                self._check_lease()  # an order may have been long on its way
                self._service.obey(order)

    def _tell(self, news: Event) -> None:
        self._outbox.send(news)

    def _on_change(self, machine: NodeResources) -> None:
        self._tell(machine)
        self._service.note_health(machine)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._children.reap()
        elif number in STOP_SIGNALS:
            self._tell(Leaving())
            self._service.quit("lost", f"its agent process was ended by {signal_name(number)}")


def _christen(secret: bytes, attempt: Attempt) -> Started:
    """Alike on all nodes, so that a gang shares its name, and a later agent finds what is left."""
    digest = hmac.digest(secret, b"%d.%d.%d" % attempt, "sha256")
    return Started(
        attempt, digest[:16].hex().encode(), process_tags.from_bytes(digest[16:]), time.time()
    )


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # it goes on while the machine sleeps


def main() -> None:
    process_tags.apply(process_tags.SERVICE)
    linux.adopt_orphans()
    server: framing.Channel[InitRemote | Command] = framing.Channel(
        daemon.take_stdin(), InitRemote | Command
    )
    try:
        terms = server.receive()
    except EOFError:
        return
    assert isinstance(terms, InitRemote)
    reaper = orphans.OrphanReaper()
    reaper.run(RemoteQueueAgent(server, terms, reaper).serve)
    os._exit(0)
