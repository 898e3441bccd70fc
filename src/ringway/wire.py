"""Control messages between the processes of a job: typed, framed and bounded.

A frame is a 4-byte length and that much MessagePack. Local sockets have abstract names, so they
leave no file behind; anyone may connect to such a name, so both ends check the other's user id.
"""

import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import IO, Any, Generic, Self, TypeVar

import msgspec

MAX_FRAME = 16 << 20
_LENGTH = struct.Struct("!I")

T = TypeVar("T")

Who = tuple[int, int]  # a process of a job: its rank and its life, as in `Badge`


class Message(msgspec.Struct, tag=True, frozen=True):
    """The base of all control messages. The class's name travels as its tag."""


class RankEnded(Message, frozen=True):
    """From the keeper to every connected rank. `how` completes "rank 3 ..."."""

    rank: int
    how: str
    blamed: tuple[int, ...] = ()  # by it, if it only ended because they had failed


class Blame(Message, frozen=True):
    """From a rank to the keeper: if `rank` now fails, the first cause lies with `culprits`."""

    rank: int
    culprits: tuple[int, ...]
    lives: tuple[Who, ...] = ()  # of the replacements among all these


class Badge(Message, frozen=True, array_like=True):
    """One process of a job."""

    rank: int  # in the first world
    life: int  # 0, or for a replacement, which of the job's restarts it is
    peer: int  # its number in the engine, which no other process ever has
    port: int = 0  # where a replacement accepts rails


# From a rank to its keeper:


class GaveUp(Message, frozen=True):
    """An uncaught exception is ending this rank, so it no longer handles the failure it blamed."""

    rank: int
    life: int


class Subscribe(Message, frozen=True):
    """Send `Waiting`, `Unfit` and `Died` on this connection, those that hold now first."""

    rank: int
    life: int


class Kit(Message, frozen=True):
    """Keep this for replacements, and the shared memory that comes with it.

    It is also the answer to `WantKit`, once there is one.
    """

    terms: bytes


class WantKit(Message, frozen=True):
    pass


class Directions(Message, frozen=True):
    """From rank 0 of a job that spans nodes: the way to it. Also the answer to `WantDirections`."""

    body: bytes


class WantDirections(Message, frozen=True):
    pass


class Ready(Message, frozen=True):
    """This replacement waits for the survivors to heal."""

    badge: Badge


class Joined(Message, frozen=True):
    """This replacement is now a member."""

    badge: Badge


class Dropped(Message, frozen=True):
    """The job has fenced that process, or has healed without it. It may still be running."""

    rank: int
    life: int
    reason: str  # completes "rank 3 ..."


class LostTouch(Message, frozen=True):
    """The subscriber has given up on that process with no proof of its end.

    It says so before it casts any ballot without that process.
    """

    rank: int
    life: int


class Regrouped(Message, frozen=True):
    """This rank has healed a group, and so is past the failures that it has blamed."""

    rank: int
    newcomers: tuple[Who, ...]


# From a keeper to its subscribers:


class Waiting(Message, frozen=True):
    """All the replacements that are ready and have not joined."""

    badges: tuple[Badge, ...]


class Unfit(Message, frozen=True):
    """That process must leave the job, since its GPU has failed."""

    rank: int
    life: int
    reason: str


class Died(Message, frozen=True):
    """That process has ended, or its node has been given up. `how` completes "rank 3 ..."."""

    rank: int
    life: int
    how: str
    witnessed: bool = False  # by its own keeper; otherwise it may still be running
    estranged: tuple[Who, ...] = ()  # all of whom it had said `LostTouch`


class ProtocolError(ConnectionError):
    """The other end sent something that is not a message of the expected kinds."""


def encode(message: Message) -> bytes:
    """The message as one frame."""
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_FRAME:
        raise ValueError(f"a control message of {len(body)} bytes is over {MAX_FRAME}")
    return _LENGTH.pack(len(body)) + body


def read(file: IO[bytes], kind: type[T]) -> T:
    """One message, from a stream that is no socket. EOFError if that ends first."""
    if len(header := file.read(_LENGTH.size)) < _LENGTH.size:
        raise EOFError
    if len(body := file.read(length := _length(header))) < length:
        raise EOFError
    return _decode(msgspec.msgpack.Decoder(kind), body)


def _length(frame: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(frame)[0]
    if length > MAX_FRAME:
        raise ProtocolError(f"a frame claims {length} bytes; the limit is {MAX_FRAME}")
    return length


def _decode(decoder: "msgspec.msgpack.Decoder[T]", body: bytes | bytearray) -> T:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from None


class Channel(Generic[T]):
    """Messages over a stream socket. `incoming` is the type, or union, that may arrive."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self.descriptors: list[int] = []  # received so far; the taker closes them
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming)
        self._bytes = bytearray()
        self._ready: deque[T] = deque()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        frame = encode(message)
        sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
        if sent < len(frame):
            self.socket.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> T:
        """Wait for the next message. EOFError if the other end has gone."""
        while not self._ready:
            self._read()
        return self._ready.popleft()

    def receive_ready(self) -> list[T]:
        """The messages that one read completes. For a socket that a selector found readable."""
        if not self._ready:  # `receive` may have read more than it took
            self._read()
        ready = list(self._ready)
        self._ready.clear()
        return ready

    def _read(self) -> None:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self.socket, 1 << 16, 8)
        except ConnectionResetError:
            raise EOFError from None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self.descriptors += descriptors
        if flags & socket.MSG_CTRUNC:  # the kernel's way to say that our table is full
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise EOFError
        self._bytes += data
        while len(self._bytes) >= _LENGTH.size:
            end = _LENGTH.size + _length(self._bytes)
            if len(self._bytes) < end:
                break
            self._ready.append(_decode(self._decoder, self._bytes[_LENGTH.size : end]))
            del self._bytes[:end]

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def local_address(job: str, role: str) -> bytes:
    """Where `role` (such as "keeper") of a job listens. Names are public, so `job` is hashed."""
    import hashlib  # it loads OpenSSL, which a job's owner can do without

    digest = hashlib.sha256(os.fsencode(f"{os.geteuid()}/{job}")).hexdigest()[:32]
    return f"\0ringway-{role}-{digest}".encode()


def keeper_address(job: str, node: int = 0) -> bytes:
    """An engine may have several nodes on one machine."""
    return local_address(job, f"keeper{node or ''}")


def listen(address: bytes) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The next connection, or None if it came from another user."""
    connection, _ = listener.accept()
    if _is_ours(connection):
        return connection
    connection.close()
    return None


def connect(address: bytes) -> socket.socket | None:
    """A connection, or None if nobody listens there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            return None
        raise
    if not _is_ours(connection):
        connection.close()
        raise PermissionError(f"another user listens at @{address[1:].decode()}")
    return connection


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id of the other end of a local connection."""
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return pid, uid


def _is_ours(connection: socket.socket) -> bool:
    return credentials(connection)[1] == os.geteuid()
