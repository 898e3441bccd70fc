"""The nodes of a Slurm allocation or a Ray cluster, as the queue's workers.

An engine may call a node dead that is only out of reach, so its word frees no job. A lost node's
jobs count as running until its lease has run out, or until a new agent there has ended them.
"""

import itertools
import os
import time
from functools import partial
from pathlib import Path

from ringway.control.loop import Loop
from ringway.launch.backends import srun
from ringway.launch.backends.client import (
    BackendClient,
    BackendError,
    ClusterNode,
    EveryNode,
    NodeLost,
    NodesReady,
)
from ringway.launch.queue_agent import logs
from ringway.launch.queue_agent.client import QueueAgentClient
from ringway.launch.queue_agent.messages import (
    Event,
    InitRemote,
    LeaseGrant,
    LeaseRequest,
    Leaving,
    LogText,
)
from ringway.scheduler.backend_config import LOCAL
from ringway.scheduler.server.dispatch import Dispatcher
from ringway.scheduler.server.node import Node

_AGENT = "ringway.launch.queue_agent.remote"
_WAY_OUT = "`ringway server start --engine` gives the queue other workers"

# In seconds:
_FIRST_NODE = 45.0  # that a start waits for one; an engine that is out of reach says so sooner
_NEXT_NODE = 2.0  # that it then waits for each further one
_LATE_NODE = 10.0  # the same, if more are known to exist
_RETRY = 10.0  # after the engine has failed


class Cluster:
    """A `Source`."""

    def __init__(self, loop: Loop, dispatcher: Dispatcher, folder: Path) -> None:
        """The logs go to `folder`."""
        self.failure = ""  # why the engine gives us nothing
        self._loop = loop
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._engine = dispatcher.pool.engine
        self._folder = folder
        self._backend: BackendClient | None = None
        self._workers: dict[int, Node] = {}  # by the id of the node
        self._notices: list[str] = []
        self._expected = 0
        self._seen: set[str] = set()
        self._changed = time.monotonic()
        self._open()

    @property
    def is_complete(self) -> bool:
        """Whether no node can join that has not been here before."""
        return not self._engine.may_grow and len(self._seen) >= max(self._expected, 1)

    @property
    def has_settled(self) -> bool:
        """Whether all nodes seem to be here that will be for now."""
        waited = time.monotonic() - self._changed
        if not self._seen or any(not worker.ready for worker in self._workers.values()):
            return waited > _FIRST_NODE
        if len(self._seen) < self._expected:
            return waited > _LATE_NODE
        return bool(self._expected) or waited > _NEXT_NODE

    @property
    def outage(self) -> str:
        if self.failure or (not self._workers and self.has_settled):
            return "; ".join([*self.problems(), _WAY_OUT])
        return ""

    def problems(self) -> list[str]:
        if self.failure:
            return [self.failure]
        return self._notices + ["the cluster has no node to work on"] * (not self._workers)

    def do_chores(self) -> None:
        now = time.monotonic()
        if self._backend is None and now - self._changed > _RETRY:
            self._open()
        for worker in self._workers.values():
            self._pool.set_silent(worker, now - worker.heard > self._engine.lease / 4 + 1)

    def close(self) -> None:
        if self._backend is not None:
            self._loop.on_readable(self._backend.fileno(), None)
            self._backend.close()
            self._backend = None

    def _open(self) -> None:
        self._changed = time.monotonic()
        try:
            if self._engine.name == "slurm":
                self._expected = len(srun.allocation(os.environ))
            lease = self._engine.lease  # no job may outlive the server by more
            backend = BackendClient(
                self._engine.name, _AGENT, EveryNode(), node_timeout=lease, grace=lease
            )
        except BackendError as error:
            self.failure = str(error)
        else:
            self._backend = backend
            self._loop.on_readable(backend.fileno(), partial(self._hear_backend, backend))

    def _hear_backend(self, backend: BackendClient) -> None:
        try:
            events = backend.receive()
        except BackendError as error:
            self.failure, self._changed = str(error), time.monotonic()
            self.close()
            while self._workers:
                _, worker = self._workers.popitem()
                worker.loss = f"was lost with the engine: {error}"
                worker.line.close()
            return
        for event in events:
            if isinstance(event, NodesReady):
                for node in event.nodes:
                    self._enlist(node)
            elif not isinstance(event, NodeLost):
                self._notices = [*self._notices[-9:], event.text]
            elif gone := self._workers.pop(event.id, None):  # its stream is about to end
                gone.loss = event.reason

    def _enlist(self, node: ClusterNode) -> None:
        # An engine may have several nodes on one machine.
        names = itertools.chain([node.name], (f"{node.name}#{n}" for n in itertools.count(2)))
        taken = {LOCAL} | {name for name, w in self._pool.workers.items() if w.line.is_open}
        worker = self._pool.worker(next(name for name in names if name not in taken))
        self._workers = {id: other for id, other in self._workers.items() if other is not worker}
        self._workers[node.id] = worker
        self._seen.add(worker.name)
        self._notices = [text for text in self._notices if f" {node.name}:" not in text]
        self.failure = ""
        worker.node, worker.our_address = node, node.socket.getsockname()[0].removeprefix("::ffff:")
        worker.heard = self._changed = time.monotonic()
        worker.silent = worker.leaving = False
        worker.line.open(
            lambda: QueueAgentClient(node.socket),
            partial(self._hear, worker),
            partial(self._lose, worker),
        )
        worker.line.send(
            InitRemote(self._engine.secret, self._engine.lease, list(worker.leftovers))
        )

    def _hear(self, worker: Node, news: Event) -> None:
        if isinstance(news, LeaseRequest):
            worker.heard = time.monotonic()
            worker.line.send(LeaseGrant(news.time))
            self._pool.set_silent(worker, False)
        elif isinstance(news, Leaving):  # a task that it got now would be lost without having run
            worker.leaving = True
            self._pool.offer(worker)
        elif not isinstance(news, LogText):
            self._dispatcher.hear(worker, news)
        elif (run := worker.runs.get(news.attempt)) is not None:
            log = logs.LogFiles(self._folder, news.attempt)
            log.write(news.stream, news.data)
            log.close()
            run.log_error = log.error or run.log_error

    def _lose(self, worker: Node) -> None:
        if worker in self._workers.values():  # else the backend has said why
            worker.loss = worker.line.problem or "has hung up"
        self._dispatcher.lose(worker, worker.heard + self._engine.lease)
