"""A channel of control messages in an event loop."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from ringway.control.framing import Channel, Message
from ringway.control.loop import Callback, Loop, SendBuffer

Incoming = TypeVar("Incoming")


class Connection(Generic[Incoming]):
    """It never waits. Once it is no longer `open`, messages are lost.

    If the other end goes, or sends what is no message, the line closes and calls `on_end`.
    """

    def __init__(
        self,
        loop: Loop,
        channel: Channel[Incoming],
        on_message: Callable[[Incoming], None],
        on_end: Callback = lambda: None,
    ) -> None:
        self.open = True
        self.channel = channel
        self.on_message = on_message
        self.on_end = on_end
        self._loop = loop
        self._outbox = SendBuffer(loop, channel.socket)
        channel.socket.setblocking(False)
        loop.on_readable(channel.fileno(), self._read)

    @property
    def backlog(self) -> int:
        return self._outbox.backlog

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        if self.open:
            self._outbox.send(message, descriptors)

    def catch_up(self) -> None:
        """Hear now all that has arrived."""
        while self.open and self._read():
            pass

    def release(self) -> socket.socket:
        """Leave the socket to the caller."""
        self.open = False
        self._loop.on_readable(self.channel.fileno(), None)
        self._loop.on_writable(self.channel.fileno(), None)
        return self.channel.socket

    def close(self) -> None:
        if self.open:
            with self.release() as sock, suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # another process may hold it too

    def _read(self) -> bool:
        """Whether there may be more."""
        try:
            messages = self.channel.receive_ready()
        except BlockingIOError:
            return False
        except (EOFError, OSError):
            self.close()
            self.on_end()
            return False
        for message in messages:
            if self.open:
                self.on_message(message)
        return True
