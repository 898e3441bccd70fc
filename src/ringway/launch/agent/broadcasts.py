"""Tells whether a signal went to every process of the job, and so need not be passed on.

Slurm and systemd signal either a job's first process or all of them, as they are configured. The
agent cannot tell which from its own signals. So it has an idle child, which only a signal to all
processes reaches, and watches what kills that child.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from ringway.control.loop import Timers
from ringway.launch.agent.children import Children

# In seconds:
_SPREAD = 0.2  # for a signal to all processes to reach the last of them
_MEMORY = 0.7  # after such a signal, for which the launcher's copy of it may still arrive


class Broadcasts:
    def __init__(self, children: Children, timers: Timers) -> None:
        self._children = children
        self._timers = timers
        self._seen: dict[int, float] = {}  # by signal, the time of the last broadcast
        self._asked: set[int] = set()
        self._probe: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._input, self._writer = os.pipe()  # the child ends with the agent, which closes these
        self._start_probe()

    def check(self, number: int, then: Callable[[bool], None]) -> None:
        """Soon tell `then` whether the signal was a broadcast. Calls until then count as one."""

        def answer() -> None:
            self._asked.remove(number)
            then(number in self._seen and time.monotonic() - self._seen[number] < _MEMORY)

        if number not in self._asked:
            self._asked.add(number)
            self._timers.call_later(_SPREAD, answer)

    def close(self) -> None:
        self._closed = True
        if self._probe is not None:
            os.kill(self._probe.pid, signal.SIGKILL)

    def _start_probe(self) -> None:
        with suppress(OSError):  # without it, the ranks may get a signal twice
            self._probe = subprocess.Popen(
                ["cat"], stdin=self._input, stderr=subprocess.DEVNULL, process_group=0
            )
            self._children.set_apart({self._probe.pid})
            self._children.watch(self._probe, self._on_exit)

    def _on_exit(self, status: int) -> None:
        self._probe = None
        if status < 0:
            self._seen[-status] = time.monotonic()
            if not self._closed:
                self._start_probe()
