"""How the two ends of a TCP connection to rank 0 prove that they know the job's secret.

    rank 0   the greeting, whether its secret is from a key file, and a nonce
    guest    a nonce, and a digest of both
    rank 0   another digest of both, or a refusal

Every part has a fixed length, so nothing that a stranger sends is ever parsed. Each side is a
generator that yields how many bytes it needs next, so that one thread can serve many at once.
"""

import hmac
import os
import socket
import time
from collections.abc import Generator

from ringway import errors
from ringway.comm.bootstrap.secret import Secret

GREETING = b"ringway\1"
_SIZE = 32  # of a nonce, and of a digest
_REFUSAL = bytes(_SIZE)

Steps = Generator[int, bytes, None]


class WrongSecret(ConnectionError):
    """On rank 0: the caller has failed to prove the secret."""


class Handshake:
    def __init__(self, connection: socket.socket, steps: Steps) -> None:
        self.socket = connection
        self.began = time.monotonic()
        self._steps = steps
        self._bytes = b""
        self._needed = next(steps)

    def advance(self) -> bool:
        """Read what has come, and say whether the proof is complete. OSError if it has failed."""
        if not (data := self.socket.recv(self._needed - len(self._bytes))):
            raise ConnectionError("the connection was closed")
        self._bytes += data
        if len(self._bytes) == self._needed:
            try:
                self._needed, self._bytes = self._steps.send(self._bytes), b""
            except StopIteration:
                return True
        return False

    def close(self) -> None:
        self.socket.close()


def as_host(connection: socket.socket, secret: Secret) -> Steps:
    ours = os.urandom(_SIZE)
    connection.sendall(GREETING + bytes([secret.file is not None]) + ours, socket.MSG_NOSIGNAL)
    theirs = yield _SIZE
    if not hmac.compare_digest((yield _SIZE), secret.derive(b"guest", ours, theirs)):
        connection.sendall(_REFUSAL, socket.MSG_NOSIGNAL)
        raise WrongSecret("a caller had another secret; give every rank the same RINGWAY_TOKEN")
    connection.sendall(secret.derive(b"host", ours, theirs), socket.MSG_NOSIGNAL)


def as_guest(connection: socket.socket, secret: Secret, place: str) -> Steps:
    if (yield len(GREETING)) != GREETING:
        raise errors.UnreachableError(
            f"what listens at {place} is not rank 0 of a job of this version of ringway. "
            "Check the address, and that no other program has that port."
        )
    host_has_file = (yield 1) != b"\0"
    theirs, ours = (yield _SIZE), os.urandom(_SIZE)
    connection.sendall(ours + secret.derive(b"guest", theirs, ours), socket.MSG_NOSIGNAL)
    if not hmac.compare_digest((yield _SIZE), secret.derive(b"host", theirs, ours)):
        raise errors.MismatchError(
            f"this rank, on {socket.gethostname()}, and rank 0 at {place} have different secrets\n"
            + _advice(secret, host_has_file)
        )


def _advice(ours: Secret, host_has_file: bool) -> str:
    same_token = "give every rank the same RINGWAY_TOKEN"
    if ours.file and host_has_file:
        return (
            "No token is set, and the two hosts have different key files. "
            f"Copy rank 0's to {ours.file}, or {same_token}."
        )
    if ours.file:
        return f"Rank 0 has a token, and this rank only the key file {ours.file}; {same_token}."
    if host_has_file:
        return f"This rank has a token, and rank 0 only its key file; {same_token}."
    return f"Check that no other job uses that address, and {same_token}."
