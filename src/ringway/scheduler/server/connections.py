"""The server's side of its clients' connections. None of them can make it wait."""

import os
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ringway.control import framing
from ringway.control.listener import Listener
from ringway.control.loop import Loop
from ringway.scheduler.protocol import Answer, Failed, Request, Stalled

_PATIENCE = 60.0  # seconds for a request to arrive
_SPARE_DESCRIPTORS = 32


class ClientConnection:
    """One connection, which carries one request."""

    def __init__(self, sock: socket.socket) -> None:
        self.channel: framing.Channel[Request] = framing.Channel(sock, Request)
        self.since = time.monotonic()
        self.on_hang_up: Callable[[], None] | None = None


class ClientConnections:
    def __init__(self, loop: Loop, on_request: Callable[[ClientConnection, Request], None]) -> None:
        self._loop = loop
        self._on_request = on_request
        self._listener: Listener | None = None
        self._silent: dict[ClientConnection, None] = {}  # oldest first, as are the others
        self._asked: dict[ClientConnection, None] = {}
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS

    def listen(self, listener: socket.socket | None) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener = Listener(self._loop, listener, self._accept) if listener else None

    def answer(self, caller: ClientConnection, answer: Answer) -> None:
        """Answers are small, so the socket's buffer takes one whole."""
        if caller in self._asked:
            with suppress(OSError):
                caller.channel.send(answer)
            self._drop(caller)

    def tell(self, caller: ClientConnection, news: Stalled) -> None:
        try:
            caller.channel.send(news)
        except OSError:
            self._drop(caller)  # a waiter will come back

    def ignore_requests(self) -> None:
        """Hang up on those who have yet to ask. They will ask the next server."""
        for caller in list(self._silent):
            self._drop(caller)

    def drop_stalled(self) -> None:
        for caller in list(self._silent):
            if time.monotonic() - caller.since > _PATIENCE:
                self._drop(caller)

    def _accept(self, sock: socket.socket) -> None:
        if len(self._silent) + len(self._asked) >= self._most:
            self._drop(next(iter(self._silent or self._asked)))  # a waiter will come back
        sock.setblocking(False)
        caller = ClientConnection(sock)
        self._silent[caller] = None
        self._loop.on_readable(sock.fileno(), lambda: self._hear(caller))

    def _hear(self, caller: ClientConnection) -> None:
        try:
            requests = caller.channel.receive_ready()
        except BlockingIOError:
            return
        except framing.ProtocolError as error:
            reason = f"the server did not understand ({error}); after an upgrade, restart it"
            with suppress(OSError):
                caller.channel.send(Failed(reason))
            self._drop(caller)
        except (EOFError, OSError):
            self._drop(caller)
        else:
            if requests and caller in self._silent:
                self._asked[caller] = self._silent.pop(caller)
                self._on_request(caller, requests[0])

    def _drop(self, caller: ClientConnection) -> None:
        self._silent.pop(caller, None)
        self._asked.pop(caller, None)
        self._loop.on_readable(caller.channel.fileno(), None)
        caller.channel.close()
        for descriptor in caller.channel.descriptors:
            os.close(descriptor)
        if caller.on_hang_up is not None:
            caller.on_hang_up()
