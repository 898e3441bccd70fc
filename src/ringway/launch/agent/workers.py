"""The processes that have been ranks of a job, and where each stands. There is no I/O here."""

from collections import deque

import msgspec

from ringway.control import messages
from ringway.launch.messages import Allocation, NodeStatus, RankExit


class Worker(msgspec.Struct, eq=False):
    """One process of a rank."""

    rank: int
    number: int  # 0, or which of the job's replacements it is
    pid: int
    seat: Allocation | None
    status: int | None = None  # once it has ended
    forced: bool = False  # the agent has told it to end
    subscribed: bool = False  # its init() has got as far as a running engine
    process_id: messages.ProcessId | None = None  # of a replacement that is ready
    admitted: bool = False  # a survivor has healed with this replacement,
    joined: bool = True  # and it has heard so
    dropped: bool = False
    unfit: str = ""  # why its GPU has failed
    mourned: bool = False  # its loss has been told, and a replacement considered
    gave_up: bool = False  # an uncaught exception has ended its main thread
    blames: set[messages.ProcessKey] = set()
    engines: set[int] = set()  # the processes that have subscribed: itself, or those that it runs
    estranged: set[messages.ProcessKey] = set()  # those with whom it has lost touch

    @property
    def running(self) -> bool:
        return self.status is None

    @property
    def is_forming(self) -> bool:
        """Whether the first world still needs something of it."""
        return self.number == 0 and not self.subscribed

    @property
    def name(self) -> str:
        return f"rank {self.rank}" if self.joined else f"the replacement of rank {self.rank}"

    def ending(self) -> RankExit:
        assert self.status is not None
        return RankExit(
            self.rank,
            self.status,
            self.forced,
            incarnation=self.number,
            joined=self.joined,
            dropped=self.dropped,
            gpu_failure=self.unfit,
            blames=tuple(self.blames),
        )


class WorkerTable:
    def __init__(self, count: int, first: int = 0) -> None:
        self.unstarted = deque(range(first, first + count))
        self.elsewhere = NodeStatus()  # on the job's other nodes
        self.workers: dict[messages.ProcessKey, Worker] = {}
        self.running: list[Worker] = []
        self.ended: list[Worker] = []  # in that order
        self.blame: dict[int, tuple[int, ...]] = {}  # whom each rank last blamed, unless it healed
        self.called_init = False  # some rank of this node has

    def add(self, worker: Worker) -> None:
        self.workers[worker.rank, worker.number] = worker
        self.running.append(worker)

    def end(self, worker: Worker, status: int) -> None:
        worker.status = status
        self.running.remove(worker)
        self.ended.append(worker)

    def standing(self) -> NodeStatus:
        """Of this node alone."""
        to_come = bool(self.unstarted)
        return NodeStatus(
            busy=to_come or bool(self.running),
            working=to_come or any(not worker.dropped for worker in self.running),
            members=to_come or any(worker.joined and not worker.dropped for worker in self.running),
            initializing=to_come or any(worker.is_forming for worker in self.running),
            called_init=self.called_init,
            failed_before_init=any(worker.is_forming for worker in self.ended),
        )

    @property
    def has_members(self) -> bool:
        """Whether there is anybody for a replacement to join."""
        return self.standing().members or self.elsewhere.members

    @property
    def at_work(self) -> bool:
        """Whether the job waits for somebody. Without ringway, a replacement just runs."""
        if self.called_init or self.elsewhere.called_init:
            return self.has_members
        return self.standing().working or self.elsewhere.working

    @property
    def failed_before_init(self) -> bool:
        """Whether a rank ended before there was a group, which can then never form."""
        called_init = self.called_init or self.elsewhere.called_init
        return called_init and (
            self.standing().failed_before_init or self.elsewhere.failed_before_init
        )

    @property
    def waiting(self) -> tuple[messages.ProcessId, ...]:
        return tuple(
            worker.process_id
            for worker in self.running
            if worker.process_id and not (worker.joined or worker.dropped or worker.forced)
        )
