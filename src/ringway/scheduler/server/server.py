"""The queue's server. It has one thread, and each turn hears, decides, commits, and then acts."""

import os
import signal
import socket
import time
from contextlib import suppress

from ringway.control.loop import Loop
from ringway.launch.masks import USER_SIGNALS
from ringway.scheduler import backend_config
from ringway.scheduler.backend_config import LOCAL
from ringway.scheduler.protocol import Serve, Stop
from ringway.scheduler.records import QueueError
from ringway.scheduler.server.dispatch import Dispatcher
from ringway.scheduler.server.handlers import RequestHandler, log
from ringway.scheduler.server.nodes import NodePool
from ringway.scheduler.server.providers import LocalProvider, NodeProvider
from ringway.scheduler.server.store import Store
from ringway.scheduler.state_dir import StateDir

_TICK = 1.0  # seconds between chores
_STARTER_PATIENCE = 5.0


class Server:
    def __init__(self, home: StateDir, lock: int, serve: Serve) -> None:
        """`lock` is the descriptor that holds `home.server_lock`. Raises QueueError."""
        self._home = home
        self._lock = lock
        self._loop = Loop()
        self._store = Store(home.database)
        recorded = backend_config.load(home)
        self._pool = NodePool(self._store, self._loop, recorded)
        self._dispatcher = Dispatcher(self._store, self._pool)  # under the last server's lease
        if serve.engine is not None:
            self._pool.engine = backend_config.chosen(serve.engine, recorded)
        self._source = self._attach(serve)
        if self._pool.engine != recorded:
            backend_config.save(home, self._pool.engine)
        self._desk = RequestHandler(home, self._loop, self._dispatcher, self._source)
        self._paused_until = 0.0
        self._loop.on_signals([signal.SIGTERM, signal.SIGINT, *USER_SIGNALS], self._on_signal)
        self._commit()
        self._desk.callers.listen(home.listen())

    def _attach(self, serve: Serve) -> NodeProvider:
        engine = self._pool.engine
        if engine.name == LOCAL:
            return LocalProvider(self._loop, self._dispatcher, self._home)
        from ringway.scheduler.server.cluster import Cluster

        if LOCAL in self._pool.workers:
            raise QueueError(
                "the last server left tasks running on this machine; "
                "`ringway wait` or `ringway cancel` them before the queue moves to a cluster"
            )
        os.environb.clear()
        os.environb.update(engine.environment)
        cluster = Cluster(self._loop, self._dispatcher, self._home.agent)
        while serve.needs_nodes and not (cluster.failure or cluster.has_settled):
            self._loop.run_once(0.1)
        if serve.needs_nodes and cluster.failure:
            raise QueueError(
                f"the queue cannot go back to its engine {engine.name}: {cluster.failure}; "
                "`ringway server start --engine` gives it another"
                if serve.engine is None
                else cluster.failure
            )
        return cluster

    def run(self, starter: socket.socket) -> None:
        """Serve until stopped. No job starts before the starter has had its say."""

        def begin() -> None:
            self._paused_until = 0
            self._loop.on_readable(starter.fileno(), None)
            starter.close()

        self._paused_until = time.monotonic() + _STARTER_PATIENCE
        self._loop.on_readable(starter.fileno(), begin)
        chores = time.monotonic() + _TICK
        while not self._is_done():
            self._loop.run_once(0 if self._has_round_due() else chores - time.monotonic())
            if time.monotonic() >= chores:
                self._do_chores()
                chores = time.monotonic() + _TICK
            if self._has_round_due():
                self._dispatcher.round()
            self._commit()
        self._leave()

    def _is_done(self) -> bool:
        if (stop := self._desk.stop) is None:
            return False
        return not (
            self._dispatcher.ledger.entries if stop.cancel else self._pool.running_on_nodes()
        )

    def _has_round_due(self) -> bool:
        paused = self._desk.stop or self._desk.trouble or time.monotonic() < self._paused_until
        return self._pool.changed and self._pool.is_ready and not paused

    def _commit(self) -> None:
        try:
            self._store.commit()
        except QueueError as error:
            if not self._desk.trouble:
                log(f"{error}; no job starts until that has passed")
            self._dispatcher.cancel_unrecorded()
            self._desk.after_commit(trouble=str(error))
        else:
            for worker in self._pool.workers.values():
                worker.line.release()
            self._desk.after_commit(trouble="")

    def _do_chores(self) -> None:
        self._pool.changed = True  # those that wait have aged
        self._store.sync()
        if not self._is_at_home():
            # Nobody can reach us any more, and a new queue may already have that path.
            self._source.close()
            os._exit(0)
        with suppress(OSError):
            if not self._home.socket.exists():
                self._desk.callers.listen(self._home.listen())
        self._desk.do_chores()
        self._dispatcher.do_chores()
        self._source.do_chores()

    def _is_at_home(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._lock), self._home.server_lock.stat())
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def _on_signal(self, number: int) -> None:
        if number not in USER_SIGNALS:  # a cluster may send those to all that it runs
            self._desk.stop = Stop(cancel=False)
            self._dispatcher.interrupt()

    def _leave(self) -> None:
        with self._desk.closing():
            self._store.sync()  # before the agent's journal says that it lacks nothing
            self._source.close()
            self._store.close()
            os.close(self._lock)
