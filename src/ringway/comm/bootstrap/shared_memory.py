"""Finding out which ranks share a host, and giving them one block of shared memory.

Host names and boot ids are no guide, since containers may or may not share them. Instead each rank
listens on a Unix socket, and two ranks share a host if one can connect to the other's socket. The
lowest rank of a host creates the memory.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ringway import linux
from ringway.control import framing, unix


class Memory(framing.Message, frozen=True):
    """The message that carries the memory's descriptor."""


class HostProbe(ExitStack):
    """This rank's Unix socket, and its connection to the first rank of its host."""

    def __init__(self) -> None:
        super().__init__()
        self.name = os.urandom(16).hex()
        self._listener = self.enter_context(unix.listen(_address(self.name)))
        self._to_first: socket.socket | None = None

    def find_first(self, lower: Sequence[str]) -> int:
        """The first rank of this host, given the probes' names of all ranks below this one."""
        for rank, name in enumerate(lower):
            with suppress(PermissionError):  # we share no memory with another user
                if connection := unix.connect(_address(name)):
                    self._to_first = self.enter_context(connection)
                    return rank
        return len(lower)

    def send_memory(self, memory: int) -> None:
        """Send the descriptor from the first rank, after all others have called `find_first`."""
        unix.send_to_backlog(self._listener, Memory(), [memory])

    def receive_memory(self) -> int:
        """Receive the descriptor on any other rank, after the first has sent it."""
        assert self._to_first is not None
        channel = framing.Channel[Memory](self._to_first, Memory)
        channel.receive()
        return channel.descriptors.pop()


def _address(name: str) -> bytes:
    return unix.local_address(name, "probe")


def create_memory(size: int) -> int:
    """Create a memfd, which leaves no name behind and does not count against /dev/shm."""
    descriptor = linux.memfd_create("ringway")
    try:
        os.ftruncate(descriptor, size)
        # Under strict accounting, touching a page that the kernel cannot supply raises SIGBUS.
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
