"""Where the ranks of a job first meet: a star of sockets around rank 0, for start-up only.

Rank 0 collects a message from every rank and hands all of them to each. It also keeps the others
told of who is still absent, so that every rank can name them, and passes on whatever goes wrong.
"""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import msgspec

from ringway import errors
from ringway.comm.agent_client import agent_address
from ringway.comm.bootstrap import ancestry, records
from ringway.comm.bootstrap.agent_endpoint import AgentEndpoint
from ringway.comm.bootstrap.deadline import Deadline
from ringway.comm.bootstrap.endpoints import Endpoint
from ringway.comm.bootstrap.identity import Identity
from ringway.control import auth, framing, messages, unix
from ringway.control.listener import Listener
from ringway.control.loop import Loop
from ringway.settings import Settings

_TICK = 0.05  # seconds between looks at the clock


class Contribution(framing.Message, tag="Word", frozen=True):
    rank: int
    size: int
    host: records.Name
    body: bytes
    process: str = ""  # its description, in a rank's first word


class Gathered(framing.Message, tag="Words", frozen=True):
    hosts: list[records.Name]
    bodies: list[bytes]


class Absent(framing.Message, frozen=True):
    ranks: list[int]


class Failed(framing.Message, frozen=True):
    error: records.Name  # of one of ringway's errors
    text: str
    ranks: tuple[int, ...] = ()  # with which the cause lies
    reason: str = ""


_ERRORS = {kind.__name__: kind for kind in errors.Error.__subclasses__()}

Incoming = (
    Contribution | Gathered | Absent | Failed | messages.RankEnded | messages.RendezvousAddress
)
Link = framing.Channel[Incoming]


class Rendezvous:
    """A context manager. An error that leaves it reaches the other ranks too."""

    def __init__(
        self, identity: Identity, settings: Settings, blame: Callable[[Iterable[int]], None]
    ) -> None:
        assert identity.endpoint is not None
        self.rank = identity.rank
        self._blame = blame
        self._identity = identity
        self._endpoint = identity.endpoint
        self._patience = Deadline(self.rank, settings)
        self._silence = settings.heartbeat_timeout
        self._loop = Loop()
        self._authenticator = auth.Authenticator(self._loop, self._welcome)
        self._listeners: list[Listener] = []
        self._watched: list[Link] = []
        self._spoke = False
        self._links: dict[int, Link] = {}
        self._agent: Link | None = None
        self._hosts: list[str] = []
        self._heard: dict[int, Contribution] = {}
        self._answer: Gathered | None = None
        self._absent: list[int] = []
        self._told: Failed | None = None  # by another rank

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = None if error is None else self._failure(error)
        if failure is not None:
            self._tell_all(failure)
        for link in self._watched:  # first, since the rest needs descriptors
            link.close()
        self._authenticator.drop_pending()
        for listener in self._listeners:
            with listener.socket:
                if failure is not None and listener.socket.family == socket.AF_UNIX:
                    _refuse_backlog(listener.socket, failure)
        if isinstance(error, errors.DeadlineError):
            self._blame(self._absent)
        elif failure is not None:
            self._blame(failure.ranks)

    def open(self) -> None:
        """Listen to the launcher, if there is one, for word of ranks that end. Find rank 0."""
        job = self._identity.job
        if job and (agent := unix.connect(agent_address(job))):
            self._agent = self._watch(agent)
        if self.rank == 0:
            assert isinstance(self._endpoint, Endpoint)
            self._listeners = [
                Listener(self._loop, sock, self._welcome, _raise_if_out_of_files)
                if sock.family == socket.AF_UNIX
                else self._authenticator.listen(sock, self._endpoint.secret, _raise_if_out_of_files)
                for sock in self._endpoint.listen()
            ]
            return None
        if self._agent is not None and isinstance(self._endpoint, AgentEndpoint):
            with contextlib.suppress(OSError):  # reading will show that it has gone
                self._agent.send(messages.GetRendezvousAddress())
        self._absent = [0]
        endpoint, authenticator, dialled = self._endpoint, self._authenticator, 0.0
        while not self._links:
            pause = self._patience.pause(endpoint.pause)
            if time.monotonic() >= dialled + (1.0 if authenticator.pending else pause):
                try:
                    for sock in endpoint.dial():
                        if sock.family == socket.AF_UNIX:
                            return self._welcome(sock)
                        authenticator.start(
                            sock, auth.as_client(sock, endpoint.secret, endpoint.place)
                        )
                except ConnectionError as error:
                    authenticator.last_error = str(error)
                dialled = time.monotonic()
            reason = authenticator.last_error or "no answer"
            self._wait(pause, endpoint.place and f"at {endpoint.place}: {reason}")

    def exchange(self, body: bytes) -> list[bytes]:
        """Every rank's `body`."""
        process = "" if self._hosts else ancestry.describe(os.getpid())
        word = Contribution(self.rank, self._identity.size, socket.gethostname(), body, process)
        words = self._collect(word) if self.rank == 0 else self._submit(word)
        if not len(words.hosts) == len(words.bodies) == word.size:
            raise records.malformed(self.name(0), "it does not list every rank")
        self._hosts = words.hosts
        return words.bodies

    def share(self, value: object, kind: Any) -> list[Any]:
        """Every rank's `value`, checked to be of that type."""
        bodies = self.exchange(msgspec.msgpack.encode(value))
        return [records.decode(body, kind, self.name(rank)) for rank, body in enumerate(bodies)]

    def name(self, rank: int) -> str:
        """A rank, with its host if that is known yet."""
        if self._hosts:
            return f"rank {rank} on {self._hosts[rank]}"
        if rank in self._heard:
            return f"rank {rank} on {self._heard[rank].host}"
        return f"rank {rank} at {self._endpoint.place or 'this host'}"

    def _collect(self, own: Contribution) -> Gathered:
        self._heard[0] = own
        told: list[int] = []
        while absent := [rank for rank in range(own.size) if rank not in self._heard]:
            self._absent = absent
            quiet = not self._wait(_TICK / 5, self._authenticator.last_refusal)
            if quiet and absent != told:
                self._tell_all(Absent(told := absent))
        heard = [self._heard.pop(rank) for rank in range(own.size)]
        words = Gathered([word.host for word in heard], [word.body for word in heard])
        self._tell_all(words)
        return words

    def _submit(self, own: Contribution) -> Gathered:
        self._absent = [0]
        self._tell_all(own)
        while (answer := self._answer) is None:
            self._wait(_TICK)
        self._answer = None
        return answer

    def _welcome(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            _keep_alive(connection, self._silence)
        link = self._watch(connection)
        if self.rank != 0:
            self._links[0] = link
            self._authenticator.drop_pending()  # the calls to its other addresses

    def _watch(self, connection: socket.socket) -> Link:
        link: Link = framing.Channel(connection, Incoming)
        self._watched.append(link)
        self._loop.on_readable(link.fileno(), lambda: self._read(link))
        return link

    def _wait(self, seconds: float, detail: str = "") -> bool:
        """Handle what comes in that time, and say whether any rank spoke."""
        self._patience.check(self._absent, detail)
        self._spoke = False
        self._loop.run_once(seconds)
        return self._spoke

    def _read(self, link: Link) -> None:
        self._spoke = True
        try:
            received = link.receive_ready()
        except (EOFError, OSError) as error:
            self._lose(link, error)
            return
        for message in received:
            match message:
                case Contribution():
                    self._admit(link, message)
                case Gathered():
                    self._answer = message
                case Absent(ranks):
                    self._absent = ranks
                case Failed("RankFailedError", text, ranks, reason):
                    raise errors.RankFailedError(text, ranks, reason)
                case Failed(name, text):
                    self._told = message
                    raise _ERRORS.get(name, errors.Error)(text)
                case messages.RendezvousAddress() if isinstance(self._endpoint, AgentEndpoint):
                    self._endpoint.follow(message)
                # Once we have reached rank 0 it speaks for all: a rank may have ended by now
                # simply because it got rank 0's last message before we did.
                case messages.RankEnded(rank, how, blamed) if self.rank == 0 or not self._links:
                    if blamed and self.rank not in blamed:  # it may end before the one that failed
                        raise _ended(blamed[0], "died or gave up")
                    raise _ended(rank, how)

    def _lose(self, link: Link, error: Exception) -> None:
        rank = next((rank for rank, known in self._links.items() if known is link), None)
        if isinstance(error, framing.ProtocolError):
            if rank is not None:
                raise records.malformed(self.name(rank), error) from None
            if link.socket.family != socket.AF_UNIX:  # it has proven the secret, so it is a rank
                sender = f"a rank at {link.socket.getpeername()[0]}"
                raise records.malformed(sender, error) from None
        self._loop.on_readable(link.fileno(), None)
        self._watched.remove(link)
        link.close()
        if rank is not None:
            how = "died or gave up" if isinstance(error, EOFError) else "fell silent"
            raise _ended(rank, how) from None

    def _admit(self, link: Link, word: Contribution) -> None:
        problem = None
        if word.size != self._identity.size:
            problem = (
                f"ranks disagree on the job's size: rank 0 has {self._identity.size}, "
                f"and rank {word.rank} has {word.size}"
            )
        elif not 0 <= word.rank < word.size:
            problem = f"a process on {word.host} claims to be rank {word.rank} of {word.size}"
        elif word.rank == 0 or self._links.setdefault(word.rank, link) is not link:
            problem = f"two processes claim to be rank {word.rank} of this job"
            for claimant in filter(None, (self._heard.get(word.rank), word)):
                problem += f"\n  {claimant.process or 'a process'} on {claimant.host}"
        if problem is not None:
            raise errors.MismatchError(problem)
        self._heard[word.rank] = word

    def _tell_all(self, message: framing.Message) -> None:
        # All but `Gathered` also go to those that have yet to say which rank they are.
        for link in self._links.values() if isinstance(message, Gathered) else self._watched:
            if link is not self._agent:
                with contextlib.suppress(OSError):  # reading will show who has gone
                    link.send(message)

    def _failure(self, error: BaseException) -> Failed:
        if self._told is not None:
            return self._told
        if not isinstance(error, errors.Error) or not hasattr(errors, type(error).__name__):
            error = _ended(self.rank, f"raised {errors.summarize(error)}")
        if isinstance(error, errors.RankFailedError):
            return Failed("RankFailedError", str(error), error.ranks, error.reason)
        # A plain Error is this rank's own trouble, such as a limit. The others are between ranks.
        culprits = (self.rank,) if type(error) is errors.Error else ()
        return Failed(type(error).__name__, str(error), culprits)


def _ended(rank: int, how: str) -> errors.RankFailedError:
    return errors.RankFailedError(f"rank {rank} {how} before the job had started", [rank], how)


def _raise_if_out_of_files(error: OSError) -> None:
    if error.errno == errno.EMFILE:
        raise error


def _refuse_backlog(listener: socket.socket, last_word: framing.Message) -> None:
    """A rank whose call is yet to be accepted thinks that it has reached rank 0, and would blame it
    for hanging up. Over TCP it would not think so before the handshake."""
    with contextlib.suppress(OSError):  # which is also how `accept` says that none is left
        listener.shutdown(socket.SHUT_RD)  # later calls are refused
        while True:
            if connection := unix.accept(listener):
                with (
                    contextlib.suppress(OSError),
                    framing.Channel[None](connection, None) as channel,
                ):
                    channel.send(last_word)


def _keep_alive(connection: socket.socket, seconds: float) -> socket.socket:
    """A host that loses power closes nothing, so have the kernel ask after it."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, int(min(max(seconds, 2) * 1000, 2**31 - 1))),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
