"""The queue's workers, and what the policy is told that each of them offers."""

import time
from collections.abc import Collection

from ringway.control.loop import Loop
from ringway.scheduler.backend_config import DEFAULT_GROUP, LOCAL, BackendConfig
from ringway.scheduler.policy import Queue, Request
from ringway.scheduler.records import Amounts, RefusedError
from ringway.scheduler.server import exclusions
from ringway.scheduler.server.line import Line
from ringway.scheduler.server.node import Node
from ringway.scheduler.server.store import Store


class NodePool:
    def __init__(self, store: Store, loop: Loop, engine: BackendConfig) -> None:
        self.workers: dict[str, Node] = {}
        self.engine = engine
        self.by_hand = store.capacity()
        self.policy = Queue()
        self.changed = True  # since the policy's last round
        self._store = store
        self._loop = loop
        self._shunning = exclusions.Exclusions()
        self._at_best = Queue()  # with every card usable: one that is too hot now refuses no job

    @property
    def is_ready(self) -> bool:
        """False while this machine is the worker, and has no agent."""
        return (local := self.workers.get(LOCAL)) is None or local.ready

    def worker(self, name: str) -> Node:
        """A new one if need be."""
        if name not in self.workers:
            self.workers[name] = Node(name, Line(self._loop))
        return self.workers[name]

    def remove(self, worker: Node) -> None:
        del self.workers[worker.name]
        if self.engine.may_grow:
            self._at_best.remove_node(worker.name)

    def running_on_nodes(self) -> int:
        workers = self.workers.values()
        return len({attempt for worker in workers if worker.carried for attempt in worker.runs})

    def misfit(self, request: Request) -> str:
        """Why no worker can run it, if none can. RefusedError if no other worker could either."""
        groups = [DEFAULT_GROUP, *self.engine.groups]
        if request.group not in (None, *groups):
            raise RefusedError(f"there is no group {request.group}; there are: {', '.join(groups)}")
        try:
            self._at_best.check(request)
        except ValueError as error:
            raise RefusedError(f"the job can never run: {error}") from None
        return self._at_best.refusal(request) or ""

    def lack(self, job: int) -> str:
        """Why a job that is free to start does not."""
        return "; ".join([self.policy.why(job, time.time()), *self._shunning.reasons(job)[:3]])

    def configure(self, by_hand: Amounts) -> None:
        for worker in self.workers.values():
            found = len(worker.machine.gpus) if worker.machine else 0
            if 0 < found < by_hand.get("gpus", 0) != self.by_hand.get("gpus"):
                raise RefusedError(f"gpus={by_hand['gpus']:g}, but the server sees only {found}")
        if by_hand != self.by_hand:
            self._store.set_capacity(by_hand)
            self.by_hand = by_hand
        self._offer_all()  # the groups may have changed too

    def set_silent(self, worker: Node, silent: bool) -> None:
        if silent != worker.silent:
            worker.silent = silent
            self.offer(worker)

    def shun(self, worker: Node, job: int, request: Request, reason: str) -> Request | None:
        """A request that keeps the job off that worker. None if no other could run it."""
        picky = exclusions.picky(job, request)
        self._shunning.add(job, worker.name, reason)
        self._offer_all()
        if self.policy.refusal(picky) is None:
            return picky
        self._shunning.remove(job, worker.name)
        self.offer(worker)
        return None

    def shun_only_for(self, jobs: Collection[int]) -> None:
        if self._shunning.keep_only(jobs):
            self._offer_all()

    def offer(self, worker: Node) -> None:
        """Tell the policy what the worker has now."""
        if worker.machine is None:
            return
        worker.measure(self.by_hand)
        name, group = worker.name, self.engine.group_of(worker.name)
        self._at_best.set_node(name, worker.capacity, group=group)
        if worker.takes_work:
            whole, shared = worker.lost_cards()
            usable = worker.usable() | self._shunning.offer(name)
            self.policy.set_node(name, usable, group=group, lost_whole=whole, lost_shared=shared)
        else:
            self.policy.remove_node(name)
        self.changed = True

    def _offer_all(self) -> None:
        for worker in self.workers.values():
            self.offer(worker)
