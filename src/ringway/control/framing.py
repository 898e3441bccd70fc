"""Control messages between the processes of a job: typed, framed and bounded.

A frame is a 4-byte length and that much MessagePack.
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


# The names under which these fields are encoded.
_ENCODED_NAMES = {
    "incarnation": "life",
    "incarnations": "lives",
    "process_id": "badge",
    "process_ids": "badges",
    "notification": "bulletin",
}


class Message(msgspec.Struct, tag=True, rename=_ENCODED_NAMES, frozen=True):
    """The base of all control messages. The class's name travels as its tag, unless it sets one.

    A queue's files and its running agent outlast an upgrade. So the tags and encoded field names
    of their messages never change, which tests/control/test_schema.py checks.
    """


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
