"""Where the ranks of a job first meet: a star of Unix sockets around rank 0, for start-up only.

Rank 0 collects a message from every rank and hands all of them to each. It also keeps the others
told of who is still absent, so that every rank can name them, and passes on whatever goes wrong.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Self, cast

from ringway import errors, wire
from ringway.comm.identity import Identity
from ringway.comm.reporter import warn_still_waiting
from ringway.errors import name_ranks
from ringway.settings import Settings

_PATIENCE = 0.05  # seconds between looks at the clock


class Word(wire.Message, frozen=True):
    rank: int
    size: int
    body: bytes


class Words(wire.Message, frozen=True):
    bodies: list[bytes]


class Absent(wire.Message, frozen=True):
    ranks: list[int]


class Failed(wire.Message, frozen=True):
    error: str  # the name of one of ringway's errors
    text: str
    ranks: tuple[int, ...] = ()
    reason: str = ""


Incoming = Word | Words | Absent | Failed | wire.RankEnded
Link = wire.Channel[Incoming]


class Meeting:
    """A context manager. An error that leaves it reaches the other ranks too."""

    def __init__(
        self, identity: Identity, settings: Settings, blame: Callable[[Iterable[int]], None]
    ) -> None:
        self._blame = blame
        self._identity = identity
        self._address = wire.local_address(identity.job, "hub")
        self._timeout = settings.timeout
        self._warn_at = settings.warn_after
        self._waited = 0.0
        self._selector = selectors.PollSelector()
        self._links: dict[int, Link] = {}
        self._keeper: Link | None = None
        self._listener: socket.socket | None = None
        self._heard: dict[int, bytes] = {}
        self._answer: Words | None = None
        self._absent: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._tell_all(self._failure(error))
        for key in self._selector.get_map().values():
            key.data.close()
        if isinstance(error, errors.RankFailedError):
            self._blame(error.ranks)
        elif isinstance(error, errors.DeadlineError):
            self._blame(self._absent)

    def open(self) -> None:
        """Listen to the launcher, if there is one, for word of ranks that end."""
        if keeper := wire.connect(wire.local_address(self._identity.job, "keeper")):
            self._keeper = self._watch(keeper)

    def exchange(self, body: bytes, descriptors: Sequence[int] = ()) -> list[bytes]:
        """Every rank's `body`. The others get rank 0's `descriptors`, from `take_descriptor`."""
        return self._collect(body, descriptors) if self._identity.rank == 0 else self._submit(body)

    def take_descriptor(self) -> int:
        return self._links[0].descriptors.pop()

    def _collect(self, body: bytes, descriptors: Sequence[int]) -> list[bytes]:
        if self._listener is None:
            self._listen()
        self._heard[0] = body
        told: list[int] = []
        while absent := [r for r in range(self._identity.size) if r not in self._heard]:
            self._absent = absent
            quiet = not self._wait(_PATIENCE / 5)
            if quiet and absent != told:
                self._tell_all(Absent(told := absent))
        words = Words([self._heard.pop(rank) for rank in range(self._identity.size)])
        self._tell_all(words, descriptors)
        return words.bodies

    def _submit(self, body: bytes) -> list[bytes]:
        self._absent = [0]
        while 0 not in self._links:
            if hub := wire.connect(self._address):
                self._links[0] = self._watch(hub)
            else:
                self._wait(min(0.001 + self._waited / 20, _PATIENCE))
        self._tell_all(Word(self._identity.rank, self._identity.size, body))
        while (answer := self._answer) is None:
            self._wait(_PATIENCE)
        self._answer = None
        return answer.bodies

    def _listen(self) -> None:
        try:
            self._listener = wire.listen(self._address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise errors.MismatchError("two processes claim to be rank 0 of this job") from None
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)

    def _watch(self, connection: socket.socket) -> Link:
        link: Link = wire.Channel(connection, Incoming)
        self._selector.register(connection, selectors.EVENT_READ, link)
        return link

    def _wait(self, seconds: float) -> bool:
        """Handle what comes in that time, and say whether anything did."""
        absent = f"{name_ranks(self._absent)} to call ringway.init()"
        waiting = f"rank {self._identity.rank} has waited {{:g}} s for {absent}"
        if self._waited >= self._timeout:
            raise errors.DeadlineError(waiting.format(self._timeout))
        if self._waited >= self._warn_at:
            warn_still_waiting(waiting.format(self._warn_at))
            self._warn_at *= 2
        start = time.monotonic()
        ready = self._selector.select(seconds)
        self._waited += min(time.monotonic() - start, 1.0)  # longer means that we were suspended
        for key, _ in ready:
            if key.data is not self._listener:
                self._read(key.data)
            elif connection := wire.accept(cast(socket.socket, key.data)):
                self._watch(connection)
        return bool(ready)

    def _read(self, link: Link) -> None:
        try:
            messages = link.receive_ready()
        except (EOFError, wire.ProtocolError):
            self._selector.unregister(link.socket)
            link.close()
            for rank in (rank for rank, known in self._links.items() if known is link):
                raise _ended(rank, "died or gave up") from None
            return
        for message in messages:
            match message:
                case Word():
                    self._admit(link, message)
                case Words():
                    self._answer = message
                case Absent(ranks):
                    self._absent = ranks
                case Failed("RankFailedError", text, ranks, reason):
                    raise errors.RankFailedError(text, ranks, reason)
                case Failed(name, text):
                    raise getattr(errors, name)(text)
                # Once we have reached rank 0 it speaks for all: a rank may have ended by now
                # simply because it got rank 0's last message before we did.
                case wire.RankEnded(rank, how) if self._identity.rank == 0 or not self._links:
                    raise _ended(rank, how)

    def _admit(self, link: Link, word: Word) -> None:
        problem = None
        if word.size != self._identity.size:
            problem = (
                f"ranks disagree on the job's size: rank 0 has {self._identity.size}, "
                f"and rank {word.rank} has {word.size}"
            )
        elif self._links.setdefault(word.rank, link) is not link:
            problem = f"two processes claim to be rank {word.rank} of this job"
        if problem is not None:
            raise errors.MismatchError(problem)
        self._heard[word.rank] = word.body

    def _tell_all(self, message: wire.Message, descriptors: Sequence[int] = ()) -> None:
        for key in self._selector.get_map().values():
            if key.data is self._listener or key.data is self._keeper:
                continue
            if isinstance(message, Words) and key.data not in self._links.values():
                continue
            with contextlib.suppress(ConnectionError):  # reading will show who has gone
                key.data.send(message, descriptors)

    def _failure(self, error: BaseException) -> Failed:
        if not isinstance(error, errors.Error) or not hasattr(errors, type(error).__name__):
            error = _ended(self._identity.rank, f"raised {errors.summarize(error)}")
        ranks, reason = getattr(error, "ranks", ()), getattr(error, "reason", "")
        return Failed(type(error).__name__, str(error), ranks, reason)


def _ended(rank: int, how: str) -> errors.RankFailedError:
    return errors.RankFailedError(f"rank {rank} {how} before the job had started", [rank], how)
