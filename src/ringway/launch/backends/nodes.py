"""The backend driver's record of its node shims: who has landed, who is heard from, and who is gone."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ringway.control.connection import Connection
from ringway.control.framing import Channel, Message
from ringway.control.loop import Loop
from ringway.launch.backends.messages import (
    BEATS_PER_SILENCE,
    Exited,
    Failed,
    Gang,
    Heartbeat,
    Hello,
    NodeConnected,
    NodeLost,
    Notice,
    Request,
    Stream,
)

FromShim = Hello | Stream | Heartbeat | Exited


@dataclass
class NodeRecord:
    """One node shim that an engine starts. The engine's thread only reads it."""

    id: int
    ranks: int
    cpus: int | None
    hello: Hello | None = None
    lifeline: Connection[FromShim] | None = None
    stream: socket.socket | None = None
    heard: float = 0.0
    landed: bool = False  # the owner has it
    gone: bool = False
    ended: bool = False


class NodeTable:
    def __init__(
        self, loop: Loop, request: Request, tell: Callable[[Message, Sequence[int]], None]
    ) -> None:
        self._loop = loop
        self._together = isinstance(request.wish, Gang)
        self._silence = request.silence
        self._tell = tell
        self._seats: dict[int, NodeRecord] = {}
        self._any_landed = False
        self._beaten = 0.0
        self._complaints: set[str] = set()

    @property
    def complete(self) -> bool:
        """Whether no more node shims will dial in."""
        return self._together and self._any_landed

    @property
    def connected(self) -> bool:
        return any(seat.lifeline for seat in self._seats.values())

    def add(self, seats: Sequence[NodeRecord]) -> None:
        self._seats |= {seat.id: seat for seat in seats}

    def admit(self, connection: socket.socket) -> None:
        channel: Channel[FromShim] = Channel(connection, FromShim)
        line: Connection[FromShim] = Connection(
            self._loop, channel, lambda first: self._greet(line, first)
        )

    def keep_watch(self) -> float:
        """Send heartbeats, and give up on the silent. Returns the seconds until it is due again."""
        now, interval = time.monotonic(), self._silence / BEATS_PER_SILENCE
        if now >= self._beaten + interval:
            stopped = now - self._beaten > self._silence / 2  # as `scontrol suspend` does to all
            self._beaten = now
            for seat in list(self._seats.values()):
                if stopped:
                    seat.heard = now
                if seat.lifeline and now - seat.heard > self._silence:
                    self._lose(seat, f"has not been heard from for {self._silence:g} s", False)
                elif seat.lifeline and seat.stream:
                    seat.lifeline.send(Heartbeat())
        return self._beaten + interval - now

    def end(self, seat: NodeRecord, name: str, reason: str) -> None:
        """The engine says that this node shim is no more."""
        if seat.landed:
            self._lose(seat, reason, True)
        elif not seat.gone:
            self._hang_up(seat)
            seat.gone = seat.ended = True
            del self._seats[seat.id]
            complaint = f"cannot start on {name}: {reason}"
            if self._together or not (self._any_landed or self._seats):
                self._tell(Failed(complaint), ())
            elif complaint not in self._complaints:
                self._complaints.add(complaint)
                self._tell(Notice(complaint), ())

    def dismiss(self) -> None:
        """Each node shim now ends its program, and then its lifeline."""
        for seat in self._seats.values():
            if seat.lifeline:
                with suppress(OSError):
                    seat.lifeline.channel.socket.shutdown(socket.SHUT_WR)

    def _greet(self, line: Connection[FromShim], first: FromShim) -> None:
        seat = self._seats.get(first.seat) if isinstance(first, Hello | Stream) else None
        if seat is None or seat.gone or seat.stream:
            line.close()
            return
        if isinstance(first, Hello):
            seat.hello, seat.lifeline, seat.heard = first, line, time.monotonic()
            line.on_message = partial(self._hear, seat)
            line.on_close = partial(self._lose, seat, "lost its processes", True)
        else:
            seat.stream = line.detach()
        if seat.lifeline and seat.stream:
            seat.lifeline.send(Heartbeat())
            party = list(self._seats.values()) if self._together else [seat]
            if all(one.lifeline and one.stream for one in party):
                self._land(party)

    def _land(self, party: Sequence[NodeRecord]) -> None:
        self._any_landed = True
        # A node shim on this machine may have come through loopback, where others cannot reach it.
        ours = (_local_address(seat.stream) for seat in party if seat.stream)
        outer = next((address for address in ours if not _is_loopback(address)), None)
        for seat in party:
            assert seat.hello
            assert seat.stream
            hello = replace(seat.hello, cpus=seat.hello.cpus if seat.cpus is None else seat.cpus)
            if outer and _is_loopback(hello.address):
                hello = replace(hello, address=outer)
            seat.landed = True
            self._tell(
                NodeConnected(hello, seat.ranks, last=seat is party[-1]), [seat.stream.fileno()]
            )

    def _hear(self, seat: NodeRecord, message: FromShim) -> None:
        seat.heard = time.monotonic()
        if isinstance(message, Exited):
            self._lose(seat, message.reason, True)

    def _lose(self, seat: NodeRecord, reason: str, ended: bool) -> None:
        if not seat.landed:
            self.end(seat, seat.hello.name if seat.hello else "a node", f"it {reason}")
            return
        self._hang_up(seat)
        if not seat.ended and (ended or not seat.gone):
            seat.gone, seat.ended = True, ended
            self._tell(NodeLost(seat.id, ended, reason), ())
        if seat.ended:
            self._seats.pop(seat.id, None)

    def _hang_up(self, seat: NodeRecord) -> None:
        if seat.lifeline:
            seat.lifeline.close()
        if seat.stream:
            with seat.stream, suppress(OSError):
                seat.stream.shutdown(socket.SHUT_RDWR)  # the owner's copy too
        seat.lifeline = seat.stream = None


def _local_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
