"""How ranks find rank 0 on a known host, when nobody has given them a port.

Rank 0 listens at the first free one of a few ports that follow from the job's name, and begins
each connection with a label of the job. The others call all of these ports, and say nothing until
they have seen the label. So they pass over other jobs and other programs, while a rank 0 that has
another key is still known to be theirs, and reported.
"""

import contextlib
import errno
import hashlib
import os
import selectors
import socket
import time
from typing import Any, cast

from ringway import errors
from ringway.comm.bootstrap import endpoints
from ringway.comm.bootstrap.endpoints import Target
from ringway.control.auth import Secret

CANDIDATES = 8
_PORTS = range(20000, 32768)  # below those that Linux gives to outgoing connections
_ANSWER = 1.0  # seconds that a call waits for the label


def draw(name: str) -> list[int]:
    """The ports that follow from a job's name. They are scattered, as other programs take runs."""
    digest = hashlib.shake_128(os.fsencode(name)).digest(4 * CANDIDATES)
    draws = (int.from_bytes(digest[at : at + 4]) for at in range(0, len(digest), 4))
    return [_PORTS[number % len(_PORTS)] for number in draws]


class Labelled:
    """The ports at which the rank 0 of the job with that name may listen, in order."""

    def __init__(self, name: str, ports: list[int]) -> None:
        self._label = Secret(os.fsencode(name)).derive(b"label")[:16]
        self._ports = ports
        self._listed = ", ".join(map(str, ports))

    def listen(self, host: str) -> socket.socket:
        for port in self._ports:
            try:
                listener = _Labelling(fileno=endpoints.listen_everywhere(port).detach())
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
            else:
                listener.label = self._label
                return listener
        raise errors.Error(
            f"rank 0 cannot listen on {host}: the ports {self._listed} are all taken. "
            "Set address to a host:port of rank 0."
        )

    def dial(self, host: str) -> socket.socket:
        addresses = endpoints.resolve(host)
        calls = endpoints.dial_all([Target(one, port) for port in self._ports for one in addresses])
        if answer := _pick(calls, self._label):
            return answer
        raise ConnectionError(f"rank 0 answers at none of the ports {self._listed}")


class _Labelling(socket.socket):
    """A listener that sends its label to whoever calls."""

    label: bytes

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        with contextlib.suppress(OSError):  # the handshake will notice
            connection.send(self.label, socket.MSG_NOSIGNAL)
        return connection, address


def _pick(calls: list[socket.socket], label: bytes) -> socket.socket | None:
    """The call that is answered with that label. The others are closed."""
    deadline = time.monotonic() + _ANSWER
    answer: socket.socket | None = None
    try:
        with selectors.PollSelector() as selector:
            for call in calls:
                selector.register(call, selectors.EVENT_READ, call)
            while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
                for key, _ in ready:
                    selector.unregister(key.data)
                    with contextlib.suppress(OSError):
                        if key.data.recv(len(label)) == label:
                            answer = cast(socket.socket, key.data)
                            return answer
        return None
    finally:
        for call in calls:
            if call is not answer:
                call.close()
