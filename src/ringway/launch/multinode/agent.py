"""The program of an agent that has a share of a job. Its standard input leads to the coordinator."""

import os
import signal
import socket
from collections import deque
from collections.abc import Callable

from ringway import linux
from ringway.control.connection import Connection
from ringway.control.framing import Channel
from ringway.control.loop import Callback, Loop
from ringway.launch import processes
from ringway.launch.agent.children import Children
from ringway.launch.agent.output import OutputReader
from ringway.launch.agent.worker_group import PeerAgents, WorkerGroup
from ringway.launch.environment import free_port
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS
from ringway.launch.messages import NodeStatus, Notify, Output, Resume, Start, Stop, Suspend
from ringway.launch.multinode.messages import (
    HEARTBEATS,
    AgentReady,
    FromCoordinator,
    Input,
    OutputAck,
    RestartGrant,
    RestartRelease,
    RestartRequest,
)
from ringway.launch.multinode.stdin import StdinReceiver


class CreditedOutput:
    """The way of the ranks' output. Its backlog is what the coordinator has not yet taken."""

    def __init__(self, line: Connection[FromCoordinator]) -> None:
        self.backlog = 0
        self._line = line

    def connect(self, on_sent: Callback) -> "CreditedOutput":
        self._on_sent = on_sent
        return self

    def send(self, output: Output) -> None:
        if self._line.open:  # otherwise it is dropped, so that it holds up no rank
            self.backlog += len(output.data)
            self._line.send(output)

    def credit(self, length: int) -> None:
        self.backlog -= length
        self._on_sent()


class RemoteBudget:
    """The job's restarts, which the coordinator holds for all nodes."""

    def __init__(self, line: Connection[FromCoordinator]) -> None:
        self._line = line
        self._claims: deque[Callable[[int | None], None]] = deque()

    def request(self, rank: int, then: Callable[[int | None], None]) -> None:
        self._claims.append(then)
        self._line.send(RestartRequest(rank))

    def release(self, incarnation: int) -> None:
        self._line.send(RestartRelease(incarnation))

    def answer(self, incarnation: int | None) -> None:
        self._claims.popleft()(incarnation)


class NodeAgent:
    def __init__(self, sock: socket.socket) -> None:
        self._loop = Loop()
        self._children = Children()
        self._line: Connection[FromCoordinator] = Connection(
            self._loop, Channel(sock, FromCoordinator), self._obey, self._lose_coordinator
        )
        self._output = CreditedOutput(self._line)
        self._relay = OutputReader(self._loop, self._output.connect)
        self._restarts = RemoteBudget(self._line)
        self._spout = StdinReceiver(self._loop, self._line.send)
        self._job: WorkerGroup | None = None
        self._told: NodeStatus | None = None
        self._signalled = False  # the engine or the node has asked for the end
        self._early_signals: set[int] = set()  # to pass on once there is a job
        self._loop.on_signals([signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS], self._on_signal)

    def serve(self) -> None:
        self._line.send(AgentReady(free_port("")))
        while self._job is None:
            self._loop.run_once()
        job = self._job
        while not job.done:
            self._loop.run_once()
            self._children.reap()
            job.advance()
            if (standing := job.standing()) != self._told:
                self._line.send(standing)
                self._told = standing
        self._relay.drain()
        self._line.send(job.finish())
        while self._line.open:  # to close first could reset the stream, and lose the report
            self._loop.run_once()

    def _start(self, start: Start) -> None:
        assert start.node is not None
        stdin = self._spout.reader if start.node.has_stdin else None
        company = PeerAgents(self._line.send, self._restarts)
        self._job = WorkerGroup(
            self._loop, self._children, self._relay, start, stdin, self._line.send, company
        )
        self._beat(start.node.node_timeout / HEARTBEATS)
        for number in self._early_signals:
            self._job.notify(number)

    def _beat(self, interval: float) -> None:
        self._told = None
        self._loop.call_later(interval, lambda: self._beat(interval))

    def _obey(self, message: FromCoordinator) -> None:
        if isinstance(message, Start):
            self._start(message)
            return
        if (job := self._job) is None or job.done:
            return
        match message:
            case Stop(number):
                job.stop(number)
            case Notify(number):
                job.notify(number)
            case Suspend():
                job.suspend()
            case Resume():
                job.resume()
            case OutputAck(length):
                self._output.credit(length)
            case Input(data):
                self._spout.write(data)
            case RestartGrant(worker):
                self._restarts.answer(worker)
            case _:
                job.hear(message)

    def _on_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self._signalled = True
            self._line.send(Stop(number))
            self._stop(number)
        elif number in USER_SIGNALS:
            (self._job.notify if self._job else self._early_signals.add)(number)

    def _lose_coordinator(self) -> None:
        """Slurm may kill the launcher as soon as it has signalled the job, whose grace goes on."""
        if self._signalled:
            self._output.credit(self._output.backlog)
        else:
            self._stop(signal.SIGKILL)

    def _stop(self, number: int) -> None:
        if self._job is None:
            os._exit(128 + number if self._line.open else 0)
        self._job.stop(number)


def main() -> None:
    linux.adopt_orphans()
    linux.on_parent_death(signal.SIGCONT)  # an agent that somebody stopped must still clean up
    try:
        NodeAgent(socket.socket(fileno=0)).serve()
    except BaseException:
        processes.kill(processes.descendants)
        raise
    os._exit(0)
