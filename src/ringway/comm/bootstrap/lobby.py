"""Where connections to a rendezvous wait until they have shown that they belong to the job."""

import contextlib
import errno
import selectors
import socket
import time

from ringway.comm.bootstrap import handshake
from ringway.comm.bootstrap.endpoints import Connector, Endpoint
from ringway.comm.bootstrap.handshake import Handshake
from ringway.control import framing, unix

_ROOM = 128  # connections; a rank that is pushed out by strangers dials again
_STAY = 10.0  # seconds
_REDIAL = 1.0  # seconds after which calls that have had no answer are made once more


class Lobby:
    """Its sockets are in the rendezvous's selector. The rendezvous gets them once they are proven."""

    def __init__(
        self, endpoint: Connector, selector: selectors.BaseSelector, silence: float
    ) -> None:
        self._endpoint = endpoint
        self._selector = selector
        self._silence = silence
        self._listeners: list[socket.socket] = []
        self._waiting: list[Handshake] = []  # the oldest first
        self._dialled = 0.0
        self._obstacle = "no answer"
        self.refusal = ""  # on rank 0: why a caller, which may have been a rank, was turned away

    def listen(self) -> None:
        assert isinstance(self._endpoint, Endpoint)
        self._listeners = self._endpoint.listen()
        for listener in self._listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)

    def dial(self, pause: float) -> socket.socket | None:
        """Call rank 0, unless the last call was too recent. A Unix socket is proven at once."""
        if time.monotonic() < self._dialled + (_REDIAL if self._waiting else pause):
            return None
        try:
            connections = self._endpoint.dial()
        except ConnectionError as error:
            connections, self._obstacle = [], str(error)
        self._dialled = time.monotonic()
        for connection in connections:
            if connection.family == socket.AF_UNIX:
                return connection
            steps = handshake.as_guest(connection, self._endpoint.secret, self._endpoint.place)
            self._seat(connection, steps)
        return None

    def obstacle(self) -> str:
        """Why rank 0 has not been reached."""
        return self._endpoint.place and f"at {self._endpoint.place}: {self._obstacle}"

    def attend(self, ready: socket.socket | Handshake) -> socket.socket | None:
        """Serve a listener or a handshake that is readable, and return a connection if proven."""
        if isinstance(ready, socket.socket):
            if ready.family == socket.AF_UNIX:
                return unix.accept(ready)
            self._accept(ready)
            return None
        if ready not in self._waiting:
            return None  # it was pushed out after the selector had reported it
        try:
            if not ready.advance():
                return None
        except OSError as error:
            self._obstacle = error.strerror or str(error)
            if isinstance(error, handshake.WrongSecret):
                self.refusal = str(error)
            self._release(ready).close()
            return None
        return _watch_for_silence(self._release(ready), self._silence)

    def sweep(self, stay: float = _STAY) -> None:
        """Drop the connections that have been here for longer than that."""
        while self._waiting and time.monotonic() - self._waiting[0].began >= stay:
            self._release(self._waiting[0]).close()

    def close(self, last_word: framing.Message | None) -> None:
        self.sweep(0)
        for listener in self._listeners:
            with listener:
                if last_word is not None and listener.family == socket.AF_UNIX:
                    _turn_away(listener, last_word)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno == errno.EMFILE:
                if not self._waiting:
                    raise
                self._release(self._waiting[0]).close()
            return
        connection.setblocking(False)
        self._seat(connection, handshake.as_host(connection, self._endpoint.secret))

    def _seat(self, connection: socket.socket, steps: handshake.Steps) -> None:
        try:
            newcomer = Handshake(connection, steps)
        except OSError:
            connection.close()
            return
        if len(self._waiting) == _ROOM:
            self._release(self._waiting[0]).close()
        self._waiting.append(newcomer)
        self._selector.register(connection, selectors.EVENT_READ, newcomer)

    def _release(self, leaver: Handshake) -> socket.socket:
        self._waiting.remove(leaver)
        self._selector.unregister(leaver.socket)
        return leaver.socket


def _turn_away(listener: socket.socket, last_word: framing.Message) -> None:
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


def _watch_for_silence(connection: socket.socket, seconds: float) -> socket.socket:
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
