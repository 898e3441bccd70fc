"""Where node shims dial in. Nothing that a caller sends is parsed until it has proved the secret."""

import errno
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from ringway.comm.bootstrap.handshake import Handshake, as_host
from ringway.comm.bootstrap.secret import Secret
from ringway.control.loop import Loop
from ringway.launch.backends.messages import BackendError

_PATIENCE = 20.0  # seconds for a caller to prove itself
_MOST_CALLERS = 512  # so that strangers cannot use up our descriptors


class Door:
    def __init__(self, loop: Loop, secret: Secret, admit: Callable[[socket.socket], None]) -> None:
        self._loop = loop
        self._secret = secret
        self._admit = admit
        self._listener: socket.socket | None = None
        self._callers: list[Handshake] = []

    def open(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        self._loop.on_readable(listener.fileno(), partial(self._accept, listener))

    def close(self) -> None:
        if self._listener is not None:
            self._loop.on_readable(self._listener.fileno(), None)
            self._listener.close()
            self._listener = None

    def dismiss_idlers(self) -> None:
        while self._callers and (
            len(self._callers) > _MOST_CALLERS
            or time.monotonic() - self._callers[0].began > _PATIENCE
        ):
            self._forget(self._callers[0]).close()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            caller = Handshake(connection, as_host(connection, self._secret))
            self._callers.append(caller)
            self._loop.on_readable(connection.fileno(), partial(self._hear, caller))

    def _hear(self, caller: Handshake) -> None:
        try:
            proved = caller.advance()
        except BlockingIOError:
            return
        except OSError:
            self._forget(caller).close()
            return
        if proved:
            self._admit(self._forget(caller))

    def _forget(self, caller: Handshake) -> socket.socket:
        self._callers.remove(caller)
        self._loop.on_readable(caller.socket.fileno(), None)
        return caller.socket


def listen(ports: Iterable[int]) -> socket.socket:
    """On every interface, at the first of these ports that is free."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server(
                ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise BackendError(f"cannot listen for the nodes: {error.strerror}") from None
    raise BackendError("cannot listen for the nodes: no port is free")
