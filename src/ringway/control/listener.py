"""Listening sockets: binding them, and accepting their connections on an event loop."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack

from ringway.control import unix
from ringway.control.loop import Loop

_RETRY_DELAY = 0.05  # seconds


class Listener:
    """Accepts connections and passes each to `on_connection`. The listener owns the socket.

    Unix connections from other users are closed. For TCP, use `auth.Authenticator.listen`.

    If accepting fails, usually for lack of file descriptors, the listener calls `on_error`.
    Unless that returns True, to say that it has freed a descriptor, the listener pauses briefly:
    the socket stays readable, so the loop would spin.
    """

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        on_connection: Callable[[socket.socket], object],
        on_error: Callable[[OSError], object] = lambda error: None,
    ) -> None:
        self.socket = sock
        self._loop = loop
        self._on_connection = on_connection
        self._on_error = on_error
        sock.setblocking(False)
        self._watch(self._accept)

    def accept_pending(self) -> None:
        """Accept all connections that are waiting, without waiting for the loop."""
        while self.socket.fileno() >= 0 and self._accept():
            pass

    def close(self) -> None:
        self._watch(None)
        self.socket.close()

    def _watch(self, callback: Callable[[], bool] | None) -> None:
        if self.socket.fileno() >= 0:
            self._loop.on_readable(self.socket.fileno(), callback)

    def _accept(self) -> bool:
        """Accept one connection. Return whether there may be more."""
        is_unix = self.socket.family == socket.AF_UNIX
        try:
            connection = unix.accept(self.socket) if is_unix else self.socket.accept()[0]
        except BlockingIOError:
            return False
        except ConnectionError:  # the client has already gone
            return True
        except OSError as error:
            if not self._on_error(error):
                self._watch(None)
                self._loop.call_later(_RETRY_DELAY, lambda: self._watch(self._accept))
            return False
        if connection is not None:
            self._on_connection(connection)
        return True


def listen_tcp(port: int = 0, device: str = "") -> socket.socket:
    """Listen on all IPv4 and IPv6 addresses, or only on those of the network interface `device`."""
    dual_stack = socket.has_dualstack_ipv6()
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(
            socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET)
        )
        if dual_stack:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if device:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(device))
        if port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("", port))
        sock.listen(socket.SOMAXCONN)
        on_failure.pop_all()
    return sock
