"""Where a server gets its workers: this machine, or the nodes of a cluster (`cluster`)."""

import time
from functools import partial
from typing import Protocol

from ringway.control.loop import Loop
from ringway.launch.queue_agent.client import LocalAgentClient
from ringway.launch.queue_agent.messages import Quit
from ringway.scheduler.backend_config import LOCAL
from ringway.scheduler.records import QueueError
from ringway.scheduler.server.dispatch import Dispatcher
from ringway.scheduler.state_dir import StateDir

_AGENT_TRIES = 6
_FAREWELL = 5.0  # seconds for an idle agent to leave


class NodeProvider(Protocol):
    @property
    def is_complete(self) -> bool:
        """Whether no worker can join that has not been here before."""

    @property
    def outage(self) -> str:
        """Why it gives us no worker at all, if that is so."""

    def problems(self) -> list[str]:
        """Those that are no single worker's."""

    def do_chores(self) -> None: ...

    def close(self) -> None: ...


class LocalProvider:
    is_complete = True

    def __init__(self, loop: Loop, dispatcher: Dispatcher, home: StateDir) -> None:
        """Returns once the agent has told what it has, and what became of the running jobs."""
        self._loop = loop
        self._dispatcher = dispatcher
        self._folder = home.agent
        self._worker = worker = dispatcher.pool.worker(LOCAL)
        for _ in range(_AGENT_TRIES):  # the last agent may just be leaving
            self._open()
            while worker.line.is_open and not worker.ready:
                loop.run_once()
            if worker.ready or self.outage:
                break
        if not worker.ready:
            raise QueueError(self.outage or f"the agent died; see {home.log}")

    @property
    def outage(self) -> str:
        return self._worker.line.problem

    def problems(self) -> list[str]:
        return []

    def do_chores(self) -> None:
        self._open()

    def close(self) -> None:
        """An agent with jobs goes on."""
        worker = self._worker
        if worker.ready and not worker.runs:
            worker.line.send(Quit())
            deadline = time.monotonic() + _FAREWELL
            while worker.line.is_open and time.monotonic() < deadline:
                self._loop.run_once(deadline - time.monotonic())

    def _open(self) -> None:
        dispatcher, worker = self._dispatcher, self._worker
        worker.line.open(
            partial(LocalAgentClient, self._folder),
            partial(dispatcher.hear, worker),
            partial(dispatcher.lose, worker),
        )
