"""The agent's end of a GPU monitor."""

import os
import signal
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ringway.control import process
from ringway.control.connection import Connection
from ringway.control.framing import Channel, Message
from ringway.control.loop import Loop
from ringway.launch import processes
from ringway.launch.agent.children import Children
from ringway.launch.masks import blocked
from ringway.launch.messages import describe_exit

Finding = TypeVar("Finding")


class GpuMonitorClient(Generic[Finding]):
    """Starts `module` as a GPU monitor. If that ends unasked, `on_lost` hears how."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        module: str,
        findings: Any,
        on_finding: Callable[[Finding], None],
        on_lost: Callable[[str], None],
    ) -> None:
        """`findings` is the type, or union, that it sends. Raises OSError if it cannot start."""
        self._children = children
        self._on_lost = on_lost
        self._wanted = True
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts a thread for each core
        with blocked():  # only the agent ends it
            self._process, sock = process.start(process.program(module), env=env)
        self._line: Connection[Finding] = Connection(loop, Channel(sock, findings), on_finding)
        children.set_apart({self._process.pid})
        children.watch(self._process, self._on_exit)

    def send(self, request: Message) -> None:
        self._line.send(request)

    def close(self) -> None:
        """Kill it with its readers, and wait for none: they may be stuck in the driver."""
        if self._wanted and self._process.returncode is None:
            os.kill(self._process.pid, signal.SIGSTOP)  # so that it starts no more
            family = {self._process.pid} | processes.descendants(of=self._process.pid)
            self._children.set_apart(family)
            processes.send(family, signal.SIGKILL)
        self._wanted = False
        self._line.close()

    def _on_exit(self, status: int) -> None:
        self._line.receive_pending()
        if self._wanted:
            self.close()
            self._on_lost(describe_exit(status))
