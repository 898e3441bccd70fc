"""The sockets on which a rank accepts rails."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from ringway.comm.net.interfaces import Interface, sharing_a_subnet

_ATTEMPTS = 8


def listen(interfaces: Sequence[Interface]) -> list[socket.socket]:
    """Listeners that share one port, and that loopback reaches too."""
    if sharing_a_subnet(interfaces):
        # Routing would send the replies of all rails through the first of those cards.
        devices = [interface.name for interface in interfaces] + ["lo"]
        for _ in range(_ATTEMPTS):
            try:
                return _listen_on(devices)
            except OSError as error:
                # The port that was free on one card may be taken on the next. Anything else is a
                # refusal, as users get before Linux 5.7.
                if error.errno != errno.EADDRINUSE:
                    break
    return _listen_on([""])


def listen_on_loopback() -> list[socket.socket]:
    return [socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)]


def _listen_on(devices: Sequence[str]) -> list[socket.socket]:
    listeners = []
    port = 0
    with ExitStack() as on_failure:
        for device in devices:
            listener = on_failure.enter_context(_dual_stack_socket())
            if device:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(device))
            listener.bind(("", port))
            listener.listen(socket.SOMAXCONN)
            port = listener.getsockname()[1]
            listeners.append(listener)
        on_failure.pop_all()
    return listeners


def _dual_stack_socket() -> socket.socket:
    if not socket.has_dualstack_ipv6():
        return socket.socket(socket.AF_INET)
    both = socket.socket(socket.AF_INET6)
    both.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return both
