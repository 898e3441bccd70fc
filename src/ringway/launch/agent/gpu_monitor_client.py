"""The agent's end of the GPU monitor: it starts that process, and restarts it when it dies."""

import os
import signal
from collections.abc import Callable
from functools import partial

from ringway.control import process
from ringway.control.connection import Connection
from ringway.control.framing import Channel
from ringway.control.loop import Loop, Timers
from ringway.launch import processes
from ringway.launch.agent.base import Agent
from ringway.launch.agent.gpu_messages import GpuSnapshot, MonitorEvent, MonitorRequest, Watch
from ringway.launch.masks import blocked
from ringway.launch.messages import describe_exit

_PROGRAM = "ringway.launch.agent.gpu_monitor"

# Seconds until the next monitor starts:
_RESTART_DELAY = 2.0  # if GPUs are unwatched
RETRY_DELAY = 60.0  # if no GPU is known, but a problem may have hidden some


class GpuMonitorClient:
    """Keeps a GPU monitor running from `start` until `stop`.

    If the monitor dies or cannot start, `on_lost` gets the words that complete "the monitor ...".
    Requests that it had not answered then stay unanswered.
    """

    def __init__(
        self,
        agent: Agent,
        timers: Loop | Timers,
        environment: dict[bytes, bytes],
        on_event: Callable[[MonitorEvent], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._agent = agent
        self._timers = timers
        self._environment = environment
        self._on_event = on_event
        self._on_lost = on_lost
        self._wanted = False
        self._has_gpus = False
        self._pid = 0
        self._connection: Connection[MonitorEvent] | None = None  # while a monitor runs

    def start(self) -> None:
        """Start a monitor, unless one is running."""
        self._wanted = True
        if self._connection is not None:
            return
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts a thread for each core
        try:
            with blocked():  # only the agent ends the monitor
                child, sock = process.start(process.program(_PROGRAM), env=env)
        except OSError as error:
            self._lose(f"cannot start: {error.strerror}")
            return
        self._pid = child.pid
        self._connection = Connection(self._agent.loop, Channel(sock, MonitorEvent), self._receive)
        self._connection.send(Watch(self._environment))
        self._agent.children.helpers.add(child.pid)
        self._agent.children.watch(child, partial(self._on_exit, self._connection))

    def request(self, request: MonitorRequest) -> None:
        """Send a request. A monitor that is waiting for its restart starts at once."""
        self.start()
        if self._connection is not None:
            self._connection.send(request)

    def stop(self) -> None:
        """Kill the monitor and its readers. Wait for none, as they may be stuck in the driver."""
        self._wanted = False
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        if self._pid:
            os.kill(self._pid, signal.SIGSTOP)  # so that it starts no more readers
            tree = {self._pid} | processes.descendants(of=self._pid)
            self._agent.children.helpers |= tree
            processes.send(tree, signal.SIGKILL)
            self._pid = 0

    def _receive(self, event: MonitorEvent) -> None:
        self._has_gpus |= isinstance(event, GpuSnapshot) and bool(event.gpus)
        self._on_event(event)

    def _on_exit(self, connection: Connection[MonitorEvent], status: int) -> None:
        if connection is self._connection:  # otherwise `stop` has killed that monitor
            self._pid = 0
            connection.receive_pending()
        if connection is self._connection:  # its last event may have led to `stop`
            connection.close()
            self._connection = None
            self._lose(describe_exit(status))

    def _lose(self, how: str) -> None:
        delay = _RESTART_DELAY if self._has_gpus else RETRY_DELAY
        self._timers.call_later(delay, lambda: self.start() if self._wanted else None)
        self._on_lost(how)
