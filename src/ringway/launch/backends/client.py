"""The owner's end of a backend.

with BackendClient("slurm", "ringway.launch.multinode.agent", Gang(ranks=8, nodes=2)) as backend:
    while select.select([backend], [], []):
        for event in backend.receive():
            ...
"""

import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ringway.control.framing import Channel
from ringway.control.process import boot
from ringway.launch import environment, processes
from ringway.launch.backends.messages import (
    BackendError,
    EveryNode,
    Failed,
    Gang,
    NodeConnected,
    NodeLost,
    Notice,
    Request,
)
from ringway.launch.masks import blocked

__all__ = [
    "BackendClient",
    "BackendError",
    "ClusterNode",
    "Event",
    "EveryNode",
    "Gang",
    "NodeLost",
    "NodesReady",
    "Notice",
]

ENGINES = ("slurm", "ray")
SILENCE = 30.0  # seconds

_CLOSING_PATIENCE = 30.0


@dataclass(frozen=True)
class ClusterNode:
    """A machine on which the program runs."""

    id: int  # in a gang 0, 1, ...; a node that comes back has a new one
    name: str  # Slurm's name for it, or its host name
    address: str  # the IP address by which it reaches us, and other nodes should reach it
    socket: socket.socket  # to the program's standard input; TCP, so it passes no descriptors
    ranks: int  # its share of a gang; else 0
    cpus: int | None  # that the engine gives us there, if it says
    python: str  # the interpreter that runs the program
    variables: Mapping[str, str]  # that the engine has set there: its choice of GPUs

    def environment(self, ours: Mapping[str, str]) -> dict[str, str]:
        """Variables of this machine, made fit for a rank on that one."""
        return environment.portable(ours) | dict(self.variables)


@dataclass(frozen=True)
class NodesReady:
    """A whole gang in its order, or for `EveryNode` one node."""

    nodes: tuple[ClusterNode, ...]


Event = NodesReady | NodeLost | Notice


class BackendClient:
    """Runs `main()` of the module `program` on each node. Only `close` waits for the engine.

    The program must end when its standard input does. It may fork. Its parent is a subreaper that
    passes signals on, and kills what is left when the backend is closed, when our process dies, or
    when it has heard nothing for `silence` seconds; but not within `grace` seconds of a signal
    from the engine that asks for the end. The program starts with SIGUSR1 and SIGUSR2 blocked.
    What it writes to its standard error is lost, but for the last line if it fails.
    """

    def __init__(
        self,
        engine: str,
        program: str,
        wish: Gang | EveryNode,
        *,
        node_timeout: float = SILENCE,
        grace: float = 0.0,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"there is no engine {engine!r}; there are {' and '.join(ENGINES)}")
        if isinstance(wish, Gang) and wish.nodes is not None and not 0 < wish.nodes <= wish.ranks:
            raise ValueError(f"{wish.ranks} ranks cannot be spread over {wish.nodes} nodes")
        try:
            with blocked():  # the backend driver ends with us, and not on a signal to the whole job
                self._driver, sock = boot(f"{__package__}.{engine}")
        except OSError as error:
            raise BackendError(f"cannot start a process: {error.strerror}") from error
        self._channel: Channel[NodeConnected | NodeLost | Notice | Failed]
        self._channel = Channel(sock, NodeConnected | NodeLost | Notice | Failed)
        self._landed: list[ClusterNode] = []
        self._failure = ""
        with suppress(ConnectionError):  # `receive` will find that the backend driver has died
            self._channel.send(Request(program, wish, node_timeout, grace))
        sock.setblocking(False)

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self) -> list[Event]:
        """What has happened, perhaps nothing. Call it when `fileno()` is readable.

        The sockets of nodes that arrive are the caller's to close. After BackendError, all nodes
        are lost, and only `close` is left to do.
        """
        try:
            messages = self._channel.receive_ready()
        except BlockingIOError:
            return []
        except EOFError:
            raise BackendError(
                self._failure or "the process that held the nodes has died"
            ) from None
        events: list[Event] = []
        for message in messages:
            if isinstance(message, Failed):
                self._failure = message.reason  # the channel ends next
            elif not isinstance(message, NodeConnected):
                events.append(message)
            else:
                self._landed.append(self._node(message))
                if message.last:
                    events.append(NodesReady(tuple(self._landed)))
                    self._landed.clear()
        return events

    def close(self) -> None:
        """End the programs, and give the nodes back or withdraw the request for them."""
        with self._channel, suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        while self._landed:
            self._landed.pop().socket.close()
        deadline = time.monotonic() + _CLOSING_PATIENCE
        while self._drivers() and time.monotonic() < deadline:
            time.sleep(0.01)
        processes.kill(self._drivers)
        self._driver.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _drivers(self) -> set[int]:
        """The backend driver's living processes. It may have forked, and is then no child of ours."""
        session = self._driver.pid
        found = processes.all_processes()
        return {process.pid for process in found if process.session == session and not process.dead}

    def _node(self, landed: NodeConnected) -> ClusterNode:
        sock = socket.socket(fileno=self._channel.descriptors.pop(0))
        sock.setblocking(True)
        hello = landed.hello
        facts = landed.ranks, hello.cpus, hello.python, hello.variables
        return ClusterNode(hello.seat, hello.name, hello.address, sock, *facts)
