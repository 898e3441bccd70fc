"""The owner's end of an agent."""

import os
import signal
import socket
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from ringway.control.framing import Channel
from ringway.launch import processes
from ringway.launch.boot import idle_agent
from ringway.launch.messages import Command, JobWarning, Report, Start, Stop
from ringway.settings import JOB_VARIABLE

# A signal may go to any thread, and Python's handler runs only when the main one wakes up.
WAKE_INTERVAL = 0.2


class AgentHandle:
    """Starts an agent. On leaving the `with` block, no process of its job is left."""

    def __init__(self) -> None:
        self._job = ""
        self._report: Report | None = None
        self._process, sock = idle_agent()
        self._channel: Channel[Report | JobWarning] = Channel(sock, Report | JobWarning)

    def start(self, start: Start, descriptors: Sequence[int]) -> None:
        self._job = start.job
        self._channel.socket.settimeout(None)
        with suppress(ConnectionError):  # `wait` will find that the agent has died
            self._channel.send(start, descriptors)

    def send(self, order: Command) -> None:
        with suppress(OSError):  # the job is already over
            self._channel.send(order)

    def stop(self, number: int) -> None:
        self.send(Stop(number))
        self._wake()

    def wait(self) -> Report | None:
        """Wait for the end of the job. None if the agent died first."""
        self._channel.socket.settimeout(WAKE_INTERVAL)
        with suppress(EOFError):
            while self._report is None:
                with suppress(TimeoutError):
                    match self._channel.receive():
                        case JobWarning(text):
                            warnings.warn(text, RuntimeWarning, stacklevel=4)
                        case Report() as report:
                            self._report = report
        if self._report is None:
            self._kill_strays()
        return self._report

    def status(self) -> int:
        """The exit status of the agent itself, once it has gone."""
        return self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._channel:
            self._channel.socket.shutdown(socket.SHUT_RDWR)  # which makes the agent end the job
        self._wake()
        self._process.wait()

    def _wake(self) -> None:
        """In case somebody has stopped the agent."""
        if self._process.returncode is None:
            processes.send([self._process.pid], signal.SIGCONT)

    def _kill_strays(self) -> None:
        """The ranks have died with their agent, but what they started has not."""
        mark = os.fsencode(f"{JOB_VARIABLE}={self._job}")
        processes.kill(lambda: processes.leftovers(self._process.pid, mark))
