"""What all agent programs share: the subreaper, signals, the event loop, reaping and the exit."""

import os
import signal
import sys
from abc import ABC, abstractmethod

from ringway import linux
from ringway.control.loop import Loop
from ringway.launch import processes
from ringway.launch.agent.children import Children
from ringway.launch.agent.output import OutputPipes
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS


class Agent(ABC):
    """The base of an agent program. Create it on the main thread, then call `run`."""

    def __init__(self, *, subreaper: bool = True) -> None:
        if subreaper:
            linux.adopt_orphans()
        self.loop = Loop()
        self.children = Children()
        self.pipes = OutputPipes(self.loop, self.output_backlog)
        self._child_exited = False
        numbers = {signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS}
        for number in (signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup; the ranks inherit it
                numbers.remove(number)
        self.loop.on_signals(numbers, self._on_signal)

    def run(self) -> None:
        """Call `serve`, and exit the process. An agent that crashes kills its jobs first."""
        try:
            self.serve()
        except BaseException:
            try:
                processes.kill(self.children.job_processes)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        os._exit(0)  # somebody may be waiting, and the interpreter has nothing to clean up

    def run_once(self, timeout: float | None = None) -> None:
        """Run one turn of the loop: handle events, reap children, and call `advance`."""
        self.loop.run_once(timeout)
        if self._child_exited:  # after the other events, so that a stop signal comes first
            self._child_exited = False
            self.children.reap()
        self.advance()
        self.pipes.throttle()

    @abstractmethod
    def serve(self) -> None:
        """Call `run_once` until the agent's work is done."""

    @abstractmethod
    def advance(self) -> None:
        """Act on what has changed in this turn of the loop."""

    @abstractmethod
    def output_backlog(self) -> int:
        """Return how many bytes of the ranks' output are waiting for their receiver."""

    @abstractmethod
    def on_signal(self, number: int) -> None:
        """Handle one of `STOP_SIGNALS` or `USER_SIGNALS`."""

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._child_exited = True
        else:
            self.on_signal(number)
