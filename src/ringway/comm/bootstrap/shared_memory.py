"""Finding out which ranks share a host, and giving them one block of shared memory.

Host names and boot ids are no guide, since containers may or may not share them. Instead all ranks
try to listen at one Unix address. On each host one succeeds, and the others connect to it and give
their ranks. The lowest rank of a host then creates the memory.
"""

import errno
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from ringway import errors, linux
from ringway.control import framing, unix
from ringway.control.polling import wait_until


class Memory(framing.Message, frozen=True):
    """The message that carries the memory's descriptor."""


class Present(framing.Message, frozen=True):
    """From a rank to the one that listens at the roll call's address on its host."""

    rank: int


class RollCall(ExitStack):
    """Finds the ranks of each host, with one connection for each rank."""

    def __init__(self, rank: int, nonce: bytes) -> None:
        super().__init__()
        self._rank = rank
        self._address = unix.local_address(nonce.hex(), "host")
        self._listener: socket.socket | None = None

    def answer(self, timeout: float) -> None:
        """Listen at the address, or give this rank to the one that listens there."""
        if not wait_until(self._try_answering, timeout):
            raise errors.DeadlineError(
                f"rank {self._rank} has waited {timeout:g} s for another rank of its host to listen"
            )

    def _try_answering(self) -> bool:
        try:
            self._listener = self.enter_context(unix.listen(self._address))
            return True
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        # This fails if the other rank has bound the address and does not listen yet, or has died.
        with suppress(ConnectionError):
            if connection := unix.connect(self._address):
                with connection:
                    framing.Channel[None](connection, None).send(Present(self._rank))
                return True
        return False

    def collect(self) -> list[int]:
        """After all ranks have answered: this host's ranks on one of them, and [] on the others."""
        if self._listener is None:
            return []
        ranks = [self._rank]
        self._listener.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                if connection := unix.accept(self._listener):
                    with connection, suppress(EOFError, OSError):  # then it is not from a rank
                        connection.setblocking(False)
                        ranks.append(framing.Channel[Present](connection, Present).receive().rank)
        return ranks


class MemorySocket(ExitStack):
    """This rank's Unix socket, and its connection to the first rank of its host."""

    def __init__(self) -> None:
        super().__init__()
        self.name = os.urandom(16).hex()
        self._listener = self.enter_context(unix.listen(_address(self.name)))
        self._to_first: socket.socket | None = None

    def connect(self, first: str) -> None:
        """Connect to the socket of this name. If its rank has died, the next exchange says so."""
        if connection := unix.connect(_address(first)):
            self._to_first = self.enter_context(connection)

    def send_memory(self, memory: int) -> None:
        """Send the descriptor from the first rank, after all others have called `connect`."""
        unix.send_to_backlog(self._listener, Memory(), [memory])

    def receive_memory(self) -> int:
        """Receive the descriptor on any other rank, after the first has sent it."""
        assert self._to_first is not None
        channel = framing.Channel[Memory](self._to_first, Memory)
        channel.receive()
        return channel.descriptors.pop()


def _address(name: str) -> bytes:
    return unix.local_address(name, "memory")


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
