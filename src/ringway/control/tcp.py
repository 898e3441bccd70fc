"""Outgoing TCP connections, and the detection of peers that vanish."""

import errno
import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple


class Target(NamedTuple):
    host: str  # a numeric address
    port: int
    device: str = ""  # the network interface that the connection must use


def resolve(host: str) -> list[str]:
    """The numeric addresses of a host.

    Raises ConnectionError, so that callers try again: a name may appear once its host has started.
    """
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ConnectionError(error.strerror) from None
    return [str(entry[4][0]) for entry in found]


def connect_all(targets: Iterable[Target]) -> list[socket.socket]:
    """Start connecting to all targets at once, so that one that drops packets delays no other.

    Raises ConnectionError if no attempt could be started.
    """
    sockets, reason = [], "it has no address that this host can use"
    for target in dict.fromkeys(targets):
        try:
            sockets.append(_connect(target))
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            reason = describe_error(error)
    if not sockets:
        raise ConnectionError(reason)
    return sockets


def _connect(target: Target) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(target.host, target.port)[0]
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family))
        sock.setblocking(False)
        # The kernel may give us the very port that rank 0, on this host, is about to bind.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if target.device:
            with suppress(PermissionError):  # before Linux 5.7
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, target.device.encode())
        with suppress(BlockingIOError):
            sock.connect(address)
        on_failure.pop_all()
    return sock


def keep_alive(sock: socket.socket, timeout: float) -> None:
    """Fail the connection after `timeout` silent seconds. A crashed host closes nothing."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    milliseconds = int(min(max(timeout, 2) * 1000, 2**31 - 1))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def describe_error(error: OSError) -> str:
    """The system's text for an error, without what Python adds to it."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
