"""The places where a rendezvous can be held: how rank 0 listens there, and how the others get in."""

import contextlib
import errno
import ipaddress
import os
import socket
from typing import NamedTuple, Protocol, runtime_checkable

from ringway import errors
from ringway.comm.bootstrap import ancestry, children
from ringway.control import unix
from ringway.control.auth import Secret
from ringway.settings import Address


class Connector(Protocol):
    """A way to rank 0, which is all that the other ranks need."""

    secret: Secret
    place: str  # as messages name it; empty on one host, where there is nothing to check
    pause: float  # the most seconds between two calls of `dial`

    def dial(self) -> list[socket.socket]:
        """Connections to rank 0, which may be under way. ConnectionError says why there is none."""


@runtime_checkable
class Endpoint(Connector, Protocol):
    def listen(self) -> list[socket.socket]: ...


class UnixEndpoint:
    """An abstract Unix socket, named after the job."""

    place = ""
    pause = 0.05

    def __init__(self, job: str, secret: Secret | None = None) -> None:
        self.secret = secret or Secret(os.fsencode(job))
        self._address = unix.local_address(job, "hub")

    def listen(self) -> list[socket.socket]:
        try:
            return [unix.listen(self._address)]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise children.rivalry(0, ancestry.listening_at(self._address)) from None

    def dial(self) -> list[socket.socket]:
        return [hub] if (hub := unix.connect(self._address)) else []


class TcpEndpoint:
    """The TCP address that the user has given."""

    pause = 0.25

    def __init__(self, address: Address, secret: Secret) -> None:
        self.secret = secret
        self.place = str(address)
        self._address = address

    def listen(self) -> list[socket.socket]:
        host, port = self._address
        try:
            return [_listen_at(host, port)]
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            raise errors.Error(
                f"rank 0 cannot listen at {self.place}: {_reason(error)}. Check that the "
                "address is of this host, and that no other job or rank 0 has that port."
            ) from None

    def dial(self) -> list[socket.socket]:
        host, port = self._address
        if "%" in host:  # resolving would lose the scope
            return dial_all([Target(host, port)])
        return dial_all([Target(found, port) for found in resolve(host)])


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:  # a name may appear only when its host has started
        raise ConnectionError(error.strerror) from None
    return [str(entry[4][0]) for entry in found]


def _listen_at(host: str, port: int) -> socket.socket:
    if host == "localhost":
        host = "127.0.0.1"
    with contextlib.suppress(ValueError):
        is_loopback = ipaddress.ip_address(host).is_loopback
        family, _, _, _, address = socket.getaddrinfo(host, port)[0]
        try:
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if is_loopback or error.errno != errno.EADDRNOTAVAIL:  # else it may be forwarded to us
                raise
    # What a name means here says little: many hosts resolve their own to 127.0.1.1.
    return listen_everywhere(port)


def listen_everywhere(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


class Target(NamedTuple):
    host: str  # numeric
    port: int
    device: str = ""  # that the connection must leave by


def dial_all(targets: list[Target]) -> list[socket.socket]:
    """Start all at once, so that an address that swallows packets holds up no other."""
    connections, reason = [], "it has no address that this host can use"
    for target in dict.fromkeys(targets):
        try:
            connections.append(_dial(target))
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            reason = _reason(error)
    if not connections:
        raise ConnectionError(reason)
    return connections


def _dial(target: Target) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(target.host, target.port)[0]
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(family))
        connection.setblocking(False)
        # The kernel may give us the very port that rank 0, on this host, is about to bind.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if target.device:
            with contextlib.suppress(PermissionError):  # before Linux 5.7
                device = target.device.encode()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
        with contextlib.suppress(BlockingIOError):
            connection.connect(address)
        on_failure.pop_all()
    return connection


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
