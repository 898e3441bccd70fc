"""Which ranks share a host, and the memory that they share.

Names and boot ids do not tell: containers share them, or not, as they please. Each rank opens a
Unix socket, its door. The lowest rank whose door answers is the first of this host.
"""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from ringway import linux
from ringway.control import framing, unix


class Memory(framing.Message, frozen=True):
    """Comes with the descriptor."""


class HostProbe(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.name = os.urandom(16).hex()
        self._listener = self.enter_context(unix.listen(_address(self.name)))
        self._to_first: socket.socket | None = None

    def find_first(self, lower: Sequence[str]) -> int:
        """The first rank of this host, given the doors of the ranks below this one."""
        for rank, name in enumerate(lower):
            with contextlib.suppress(PermissionError):  # we share no memory with another user
                if connection := unix.connect(_address(name)):
                    self._to_first = self.enter_context(connection)
                    return rank
        return len(lower)

    def hand_out(self, memory: int) -> None:
        """On the first rank, once all others have knocked."""
        self._listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                if connection := unix.accept(self._listener):
                    # The rendezvous will name a rank that has died.
                    with connection, contextlib.suppress(ConnectionError):
                        framing.Channel[None](connection, None).send(Memory(), [memory])

    def take(self) -> int:
        """On the others, once the first has handed the memory out."""
        assert self._to_first is not None
        channel = framing.Channel[Memory](self._to_first, Memory)
        channel.receive()
        return channel.descriptors.pop()


def _address(name: str) -> bytes:
    return unix.local_address(name, "door")


def create_memory(size: int) -> int:
    """A memfd has no name to leave behind, and does not count against /dev/shm."""
    descriptor = linux.memfd_create("ringway")
    try:
        os.ftruncate(descriptor, size)
        # Under strict accounting, touching a page that cannot be had would be SIGBUS.
        if _overcommit_is_strict():
            os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _overcommit_is_strict() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
