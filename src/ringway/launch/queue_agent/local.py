"""The program of a queue's agent. Its standard input is a socket to its first server."""

import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

from ringway import linux
from ringway.control import framing, unix
from ringway.control.connection import SendBuffer
from ringway.control.listener import Listener
from ringway.control.loop import Loop
from ringway.launch import process_tags
from ringway.launch.agent.children import Children
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS
from ringway.launch.messages import signal_name
from ringway.launch.queue_agent import daemon, logs, orphans
from ringway.launch.queue_agent.attempts import AttemptManager
from ringway.launch.queue_agent.daemon import SOCKET
from ringway.launch.queue_agent.journal import Journal, NewerJournal, Started
from ringway.launch.queue_agent.lookout import QueueGpuMonitorClient
from ringway.launch.queue_agent.messages import (
    Attempt,
    Command,
    Event,
    InitFailed,
    InitLocal,
    NodeResources,
)

# In seconds:
_LOCK_PATIENCE = 1.0  # for an agent that is on its way out
_LAST_WORDS = 5.0  # for a server to read them
_LONGEST_SLEEP = 3600.0  # `poll` cannot wait for months, and a time limit may be that long

_HERE = Path()  # the folder, even if it is renamed, and never a new one of the same name


class LocalQueueAgent:
    """Has at most one server: the last that has connected."""

    def __init__(self, listener: socket.socket, reaper: orphans.OrphanReaper) -> None:
        self._loop = loop = Loop()
        self._children = Children()
        self._server: tuple[framing.Channel[Command], SendBuffer] | None = None
        self._idle_since: float | None = None
        self._service = AttemptManager(
            loop,
            self._children,
            reaper.orphans,
            self._tell,
            journal=Journal(_HERE / "journal"),
            christen=_christen,
            open_log=partial(logs.LogFiles, _HERE),
        )
        self._gpu_monitor = QueueGpuMonitorClient(
            loop, self._children, self._service.timers, self._on_change
        )
        self._listener = Listener(loop, listener, self.attach)
        loop.on_signals([signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS], self._on_signal)

    def attach(self, sock: socket.socket) -> None:
        self._detach()  # with all that the last server has sent, and we have not read
        sock.setblocking(False)
        self._server = framing.Channel(sock, Command), SendBuffer(self._loop, sock)
        self._loop.on_readable(sock.fileno(), self._hear)
        self._tell(self._service.attach())
        if self._gpu_monitor.machine is not None:
            self._tell(self._gpu_monitor.machine)

    def serve(self, linger: float) -> None:
        service = self._service
        while (stay := self._time_to_stay(linger)) > 0:
            self._loop.run_once(stay)
            service.advance()
            if self._server is not None:
                self._server[1].flush()
        self._listener.close()
        self._gpu_monitor.close()
        service.close()

    def _time_to_stay(self, linger: float) -> float:
        now, service = time.monotonic(), self._service
        if service.busy or (self._server and not service.quitting):
            self._idle_since = None
            return _LONGEST_SLEEP
        if service.quitting:
            linger = _LAST_WORDS if self._server and self._server[1].backlog else 0
        self._idle_since = self._idle_since or now
        return self._idle_since + linger - now

    def _hear(self) -> None:
        assert self._server is not None
        try:
            orders = self._server[0].receive_ready()
        except BlockingIOError:
            return
        except (EOFError, OSError):
            self._detach()
            return
        for order in orders:
            self._service.obey(order)

    def _detach(self) -> None:
        if self._server is not None:
            channel, outbox = self._server
            self._loop.on_readable(channel.fileno(), None)
            outbox.close()
            self._server = None

    def _tell(self, news: Event) -> None:
        if self._server is not None:
            self._server[1].send(news)

    def _on_change(self, machine: NodeResources) -> None:
        self._tell(machine)
        self._service.note_health(machine)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._children.reap()
        elif number in STOP_SIGNALS:
            self._service.quit("lost", f"its agent process was ended by {signal_name(number)}")


def _christen(attempt: Attempt) -> Started:
    return Started(attempt, os.urandom(16).hex().encode(), process_tags.new(), time.time())


def _take(folder: bytes) -> socket.socket:
    """Lock the folder for good, and listen there. TimeoutError if it has an agent."""
    os.chdir(folder)
    _HERE.chmod(0o700)
    daemon.lock(_HERE / "keeper.lock", _LOCK_PATIENCE)
    daemon.log_errors_to(_HERE / "keeper.log")
    Path(SOCKET).unlink(missing_ok=True)
    listener = unix.listen(SOCKET.encode())
    listener.setblocking(False)
    return listener


def main() -> None:
    first: framing.Channel[InitLocal] = framing.Channel(daemon.detach(), InitLocal)
    linux.adopt_orphans()
    try:
        settle = first.receive()
    except EOFError:
        return
    reaper = orphans.OrphanReaper()
    try:
        agent = LocalQueueAgent(_take(settle.folder), reaper)
    except TimeoutError:
        return  # the server will try again, and find the other
    except (OSError, NewerJournal) as error:
        first.send(InitFailed.by(error, settle.folder))
        return
    agent.attach(first.socket)
    reaper.run(lambda: agent.serve(settle.linger))
    os._exit(0)  # the lock and the server's socket go together
