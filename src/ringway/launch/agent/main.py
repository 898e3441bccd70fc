"""The agent's program. Its standard input is a socket to its owner."""

import os
import signal
import socket
from functools import partial
from typing import TYPE_CHECKING

from ringway import linux
from ringway.control.connection import Connection, SendBuffer
from ringway.control.framing import Channel
from ringway.control.loop import Loop
from ringway.launch import processes
from ringway.launch.agent.children import Children
from ringway.launch.agent.output import OutputReader
from ringway.launch.agent.worker_group import WorkerGroup
from ringway.launch.masks import USER_SIGNALS
from ringway.launch.messages import Command, Notify, Resume, Start, Stop, Suspend

if TYPE_CHECKING:
    from ringway.launch.multinode.coordinator import Coordinator


def main() -> None:
    owner_pid = os.getppid()
    linux.on_parent_death(signal.SIGCONT)  # an agent that somebody stopped must still clean up
    channel: Channel[Command] = Channel(socket.socket(fileno=0), Command)
    try:
        start = channel.receive()
    except EOFError:
        return
    assert isinstance(start, Start)
    if start.cluster is None:  # a coordinator must not adopt the process that runs srun
        linux.adopt_orphans()
    output, stdin, *_ = *channel.descriptors, None
    assert output is not None

    def obey(order: Command) -> None:
        match order:
            case Stop(number):
                job.stop(number)
            case Notify(number):
                job.notify(number)
            case Suspend():
                job.suspend()
            case Resume():
                job.resume()

    def lose_owner() -> None:
        owner.close()
        job.stop(signal.SIGKILL)

    def on_signal(number: int) -> None:
        if number in USER_SIGNALS:
            job.notify(number)
        elif number != signal.SIGCHLD:  # which only has to wake the loop
            job.stop(number)

    loop, children = Loop(), Children()
    numbers = [signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, *USER_SIGNALS]
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, ranks inherit that
            numbers.append(number)
    loop.on_signals(numbers, on_signal)
    loop.on_exit(owner_pid, lose_owner)
    owner = Connection(loop, channel, obey, lose_owner)
    relay = OutputReader(loop, partial(SendBuffer, loop, socket.socket(fileno=output)))
    job: WorkerGroup | Coordinator
    if start.cluster is None:
        job = WorkerGroup(loop, children, relay, start, stdin, owner.send)
    else:
        from ringway.launch.multinode import coordinator

        job = coordinator.Coordinator(loop, relay, start, stdin, owner.send)
    try:
        owner.receive_pending()  # on orders that came with the start
        while not job.done:
            loop.run_once()
            children.reap()
            job.advance()
        report = job.finish()
    except BaseException:
        processes.kill(processes.descendants)
        raise

    relay.drain()
    owner.send(report)
    while owner.open and (owner.backlog or relay.backlog):
        loop.run_once()
    os._exit(0)  # the owner is waiting, and there is nothing for the interpreter to tidy
