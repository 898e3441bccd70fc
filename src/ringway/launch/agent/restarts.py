"""Under --survive: says that a rank is lost, and starts its replacement."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ringway.control.loop import Timers
from ringway.launch.agent.spawn import SpawnError
from ringway.launch.agent.terminate import Terminator
from ringway.launch.agent.workers import Worker, WorkerTable
from ringway.launch.messages import Allocation, Reallocate

# Peers often drop a rank before it has quite ended, and its exit status says more than they can.
_STATUS_PAUSE = 0.2  # seconds


class RestartBudget(Protocol):
    """A job's restarts. Each has a number from 1 on, which becomes the replacement's life."""

    def request(self, rank: int, then: Callable[[int | None], None]) -> None:
        """`then` gets the number, at once or later, or None if no restart is left."""

    def release(self, incarnation: int) -> None: ...


class LocalBudget:
    """The pool itself."""

    def __init__(self, count: int) -> None:
        self._free = list(range(count, 0, -1))  # the lowest goes first

    def request(self, rank: int, then: Callable[[int | None], None]) -> None:
        then(self._free.pop() if self._free else None)

    def release(self, incarnation: int) -> None:
        self._free = sorted([*self._free, incarnation], reverse=True)


class RestartManager:
    def __init__(
        self,
        restarts: int,
        pool: RestartBudget,
        roster: WorkerTable,
        timers: Timers,
        ender: Terminator,
        say: Callable[[str], None],
        launch: Callable[[int, int, Allocation | None], None],
    ) -> None:
        self.ask_for_seat: Callable[[Reallocate], None] | None = (
            None  # if a GPU monitor is watching
        )
        self.starting = 0  # replacements that have their seats, and wait for their turn
        self._restarts = restarts
        self._roster = roster
        self._timers = timers
        self._ender = ender
        self._say = say
        self._launch = launch
        self._pool = pool
        self._numbers: dict[int, int] = {}  # by rank: the restart that is claimed for it
        self._due: dict[int, Worker] = {}  # by rank: whose replacement is decided, but not started
        self._asked: set[int] = set()  # the ranks among those for which the GPU monitor seeks cards
        self._swept: set[Worker] = set()  # nothing of these is running
        self._closed = False

    def close(self) -> None:
        """The job is ending."""
        self._closed = True

    def mourn_soon(self, worker: Worker, how: str) -> None:
        self._timers.call_later(_STATUS_PAUSE, lambda: self.mourn(worker, how))

    def mourn(self, worker: Worker, how: str) -> None:
        """`how` completes "rank 3 ...". Only the first call for a process counts."""
        if worker.mourned or self._closed:
            return
        worker.mourned = True
        news = f"ringway: {worker.name} {how}"
        if not self._roster.has_members:
            self._say(f"{news}; no other rank is running.")
        elif not self._restarts:
            self._say(f"{news}; the job goes on without it.")
        else:
            self._pool.request(worker.rank, partial(self._replace, worker, news))

    def _replace(self, worker: Worker, news: str, number: int | None) -> None:
        if number is None:
            self._say(f"{news}; the job goes on without it, as no restart is left.")
            return
        self._due[worker.rank], self._numbers[worker.rank] = worker, number
        if not (worker.seat and worker.seat.gpus):
            self._say(f"{news}; the job goes on, and a replacement starts ({self._count(number)}).")
            self._start_soon(worker.rank, worker.seat)
            return
        self._say(f"{news}; the job goes on.")
        if worker in self._swept or (worker.unfit and len(worker.seat.gpus) == 1):
            self._find_seat(worker)  # a process that hangs on a failed card is in nobody's way
        else:
            self._ender.force_soon(worker)

    def release(self, worker: Worker) -> None:
        """Nothing of a lost rank is running any more, so its cards are free."""
        self._swept.add(worker)
        if self._due.get(worker.rank) is worker and worker.seat and worker.seat.gpus:
            self._find_seat(worker)

    def reseated(self, rank: int, seat: Allocation | None, reason: str) -> None:
        if seat is not None:
            self._start_soon(rank, seat)
        else:
            self._give_up(rank, reason)

    def lose_gpu_monitor(self) -> None:
        self.ask_for_seat = None
        for rank in list(self._asked):
            self._keep_seat(self._due[rank])

    def _find_seat(self, worker: Worker) -> None:
        if worker.rank in self._asked:
            return
        self._asked.add(worker.rank)
        if self.ask_for_seat is None:
            self._keep_seat(worker)
        else:
            seats = [other.seat for other in self._roster.running if other.seat]
            self.ask_for_seat(
                Reallocate(worker.rank, [card for seat in seats for card in seat.gpus])
            )

    def _keep_seat(self, worker: Worker) -> None:
        seat = None if worker.unfit else worker.seat
        self.reseated(worker.rank, seat, "no spare GPU can be found without the health monitor")

    def _start_soon(self, rank: int, seat: Allocation | None) -> None:
        """From a timer, so not while the job is suspended, and after other deaths are known."""
        self.starting += 1
        self._timers.call_later(0, lambda: self._start(rank, seat))

    def _start(self, rank: int, seat: Allocation | None) -> None:
        self.starting -= 1
        if self._closed or not self._roster.has_members:
            self._settle(rank)
            return
        try:
            self._launch(rank, self._numbers[rank], seat)
        except SpawnError as error:
            self._give_up(rank, str(error))
            return
        count = self._count(self._numbers.pop(rank))
        self._settle(rank)
        if seat and seat.gpus:
            cards = ", ".join(seat.gpus)
            self._say(f"ringway: a replacement of rank {rank} starts on {cards} ({count}).")

    def _give_up(self, rank: int, reason: str) -> None:
        self._settle(rank)
        if not self._closed:
            self._say(f"ringway: rank {rank} gets no replacement: {reason}.")

    def _settle(self, rank: int) -> None:
        self._due.pop(rank, None)
        self._asked.discard(rank)
        if rank in self._numbers:
            self._pool.release(self._numbers.pop(rank))

    def _count(self, number: int) -> str:
        return f"restart {number} of {self._restarts}"
