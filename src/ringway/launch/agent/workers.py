"""The processes that have been ranks of a job, and where each stands. There is no I/O here."""

from collections import deque

import msgspec

from ringway.control import messages
from ringway.launch.messages import Ending, Seat, Standing


class Life(msgspec.Struct, eq=False):
    """One process of a rank."""

    rank: int
    number: int  # 0, or which of the job's replacements it is
    pid: int
    seat: Seat | None
    status: int | None = None  # once it has ended
    forced: bool = False  # the keeper has told it to end
    subscribed: bool = False  # its init() has got as far as a running engine
    badge: messages.Badge | None = None  # of a replacement that is ready
    admitted: bool = False  # a survivor has healed with this replacement,
    joined: bool = True  # and it has heard so
    dropped: bool = False
    unfit: str = ""  # why its GPU has failed
    mourned: bool = False  # its loss has been told, and a replacement considered
    gave_up: bool = False  # an uncaught exception has ended its main thread
    blames: set[messages.Who] = set()
    engines: set[int] = set()  # the processes that have subscribed: itself, or those that it runs
    estranged: set[messages.Who] = set()  # those with whom it has lost touch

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

    def ending(self) -> Ending:
        assert self.status is not None
        return Ending(
            self.rank,
            self.status,
            self.forced,
            life=self.number,
            joined=self.joined,
            dropped=self.dropped,
            unfit=self.unfit,
            blames=tuple(self.blames),
        )


class Roster:
    def __init__(self, count: int, first: int = 0) -> None:
        self.unstarted = deque(range(first, first + count))
        self.elsewhere = Standing()  # on the job's other nodes
        self.lives: dict[messages.Who, Life] = {}
        self.running: list[Life] = []
        self.ended: list[Life] = []  # in that order
        self.blame: dict[int, tuple[int, ...]] = {}  # whom each rank last blamed, unless it healed
        self.called_init = False  # some rank of this node has

    def add(self, life: Life) -> None:
        self.lives[life.rank, life.number] = life
        self.running.append(life)

    def end(self, life: Life, status: int) -> None:
        life.status = status
        self.running.remove(life)
        self.ended.append(life)

    def standing(self) -> Standing:
        """Of this node alone."""
        to_come = bool(self.unstarted)
        return Standing(
            busy=to_come or bool(self.running),
            working=to_come or any(not life.dropped for life in self.running),
            members=to_come or any(life.joined and not life.dropped for life in self.running),
            forming=to_come or any(life.is_forming for life in self.running),
            called_init=self.called_init,
            miscarried=any(life.is_forming for life in self.ended),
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
    def stillborn(self) -> bool:
        """Whether a rank ended before there was a group, which can then never form."""
        called_init = self.called_init or self.elsewhere.called_init
        return called_init and (self.standing().miscarried or self.elsewhere.miscarried)

    @property
    def waiting(self) -> tuple[messages.Badge, ...]:
        return tuple(
            life.badge
            for life in self.running
            if life.badge and not (life.joined or life.dropped or life.forced)
        )
