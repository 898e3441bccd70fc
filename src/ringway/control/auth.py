"""The job's secret, and the handshake in which both ends of a TCP connection prove it.

    server   the greeting, whether its secret is from a key file, and a nonce
    client   a nonce, and a digest of both nonces
    server   another digest of both nonces, or a refusal

Every part has a fixed length, so nothing from an unauthenticated peer is ever parsed. Each side is
a generator that yields how many bytes it needs next, so that one thread can serve many at once.
"""

import errno
import hmac
import os
import socket
import stat
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

import msgspec

from ringway import errors, log
from ringway.control.listener import Listener
from ringway.control.loop import Loop

GREETING = b"ringway\1"
HANDSHAKE_TIMEOUT = 20.0  # seconds

_MAX_KEY_SIZE = 4096
_NONCE_SIZE = 32  # also the size of a digest
_REFUSAL = bytes(_NONCE_SIZE)
_SAME_TOKEN = "give every rank the same RINGWAY_TOKEN"

Handshake = Generator[int, bytes, None]


class Secret(msgspec.Struct, frozen=True):
    """What the processes of a job share. Its `repr` does not show the value."""

    value: bytes
    file: Path | None = None  # the key file, if the value is from there

    def __repr__(self) -> str:
        return f"Secret(file={self.file!r})"

    def derive(self, purpose: bytes, *nonces: bytes) -> bytes:
        """32 bytes that only a holder of the secret can compute, and that do not reveal it."""
        return hmac.digest(self.value, b"".join([purpose, b"\0", *nonces]), "sha256")


def find_secret(token: str | None) -> Secret:
    """The setting `token`, or else the key in the user's key file, which is made if missing."""
    if token is not None:
        return Secret(os.fsencode(token))
    path = _key_file()
    try:
        if not path.exists():
            _create_key_file(path)
        with path.open("rb") as file:
            mode, key = path.stat().st_mode, file.read(_MAX_KEY_SIZE + 1)
    except OSError as error:
        raise errors.Error(
            f"cannot use the key file {path}: {error.strerror}. Fix that, or {_SAME_TOKEN}."
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise errors.Error(f"the key file {path} is open to other users. Run `chmod 600 {path}`.")
    if len(key) > _MAX_KEY_SIZE:
        raise errors.Error(f"the key file {path} has over {_MAX_KEY_SIZE} bytes, so it is no key.")
    if not key.strip():
        raise errors.Error(f"the key file {path} is empty. Remove it, and a new one is made.")
    return Secret(key.strip(), path)


def _key_file() -> Path:
    # platformdirs finds the same folder, but importing it would add 7 ms to each rank's start.
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not folder.is_absolute():
        try:
            folder = Path.home() / ".config"
        except RuntimeError:  # as in a container that runs under a user id with no name
            raise errors.Error(
                f"this user has no home folder for the key file. Set HOME, or {_SAME_TOKEN}."
            ) from None
    return folder / "ringway" / "key"


def _create_key_file(path: Path) -> None:
    """Create the file atomically, also on NFS. If several ranks try at once, one of them wins."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"key-{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "w") as file:
            print(os.urandom(32).hex(), file=file, flush=True)
            os.fsync(descriptor)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()


class WrongSecret(ConnectionError):
    """Raised on the server when a client fails to prove the secret."""


def as_server(sock: socket.socket, secret: Secret) -> Handshake:
    """The server's side of the handshake."""
    ours = os.urandom(_NONCE_SIZE)
    sock.sendall(GREETING + bytes([secret.file is not None]) + ours, socket.MSG_NOSIGNAL)
    theirs = yield _NONCE_SIZE
    if not hmac.compare_digest((yield _NONCE_SIZE), secret.derive(b"guest", ours, theirs)):
        sock.sendall(_REFUSAL, socket.MSG_NOSIGNAL)
        raise WrongSecret(f"a client had another secret; {_SAME_TOKEN}")
    sock.sendall(secret.derive(b"host", ours, theirs), socket.MSG_NOSIGNAL)


def as_client(sock: socket.socket, secret: Secret, address: str) -> Handshake:
    """The client's side of the handshake. `address` names the server in errors."""
    if (yield len(GREETING)) != GREETING:
        raise errors.UnreachableError(
            f"what listens at {address} is not rank 0 of a job of this version of ringway. "
            "Check the address, and that no other program has that port."
        )
    server_has_file = (yield 1) != b"\0"
    theirs, ours = (yield _NONCE_SIZE), os.urandom(_NONCE_SIZE)
    sock.sendall(ours + secret.derive(b"guest", theirs, ours), socket.MSG_NOSIGNAL)
    if not hmac.compare_digest((yield _NONCE_SIZE), secret.derive(b"host", theirs, ours)):
        raise errors.MismatchError(
            f"this rank, on {socket.gethostname()}, and rank 0 at {address} have different "
            f"secrets\n{_advice(secret, server_has_file)}"
        )


def _advice(ours: Secret, server_has_file: bool) -> str:
    if ours.file and server_has_file:
        return (
            "No token is set, and the two hosts have different key files. "
            f"Copy rank 0's to {ours.file}, or {_SAME_TOKEN}."
        )
    if ours.file:
        return f"Rank 0 has a token, and this rank only the key file {ours.file}; {_SAME_TOKEN}."
    if server_has_file:
        return f"This rank has a token, and rank 0 only its key file; {_SAME_TOKEN}."
    return f"Check that no other job uses that address, and {_SAME_TOKEN}."


def authenticate(sock: socket.socket, handshake: Handshake) -> None:
    """Run one side of the handshake on a blocking socket."""
    progress = _Progress(sock, handshake)
    while not progress.advance():
        pass


class _Progress:
    """Feeds a handshake the bytes that it asks for."""

    def __init__(self, sock: socket.socket, handshake: Handshake) -> None:
        self._socket = sock
        self._handshake = handshake
        self._received = b""
        self._needed = next(handshake)

    def advance(self) -> bool:
        """Read once, and return whether the handshake is complete. Raise OSError if it fails."""
        if not (data := self._socket.recv(self._needed - len(self._received))):
            raise ConnectionError("the connection was closed")
        self._received += data
        if len(self._received) == self._needed:
            try:
                self._needed, self._received = self._handshake.send(self._received), b""
            except StopIteration:
                return True
        return False


class Authenticator:
    """Runs many handshakes on an event loop, and passes on the sockets whose handshake succeeds.

    A handshake is dropped if it takes too long, or if it is the oldest of more than `max_pending`.
    So unauthenticated peers cannot use up this process's descriptors.
    """

    def __init__(
        self,
        loop: Loop,
        on_authenticated: Callable[[socket.socket], object],
        max_pending: int = 512,
    ) -> None:
        self.pending: dict[socket.socket, _Progress] = {}  # oldest first
        self.last_error = ""  # why a handshake last failed
        self.last_refusal = ""  # set once a client has had the wrong secret
        self._loop = loop
        self._max_pending = max_pending
        self._on_authenticated = on_authenticated

    def listen(
        self,
        sock: socket.socket,
        secret: Secret,
        on_error: Callable[[OSError], object] = lambda error: None,
    ) -> Listener:
        """Authenticate the clients of a TCP socket.

        `on_error` gets the errors of accepting that dropping a pending handshake cannot fix.
        """

        def free_descriptor(error: OSError) -> bool:
            if error.errno == errno.EMFILE and self.pending:
                self._drop(next(iter(self.pending)))
                return True
            on_error(error)
            return False

        def accept(client: socket.socket) -> None:
            self.start(client, as_server(client, secret))

        return Listener(self._loop, sock, accept, free_descriptor)

    def start(self, sock: socket.socket, handshake: Handshake) -> None:
        """Take over a TCP socket, which may still be connecting, and run a handshake on it."""
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.pending[sock] = _Progress(sock, handshake)
        except OSError:
            sock.close()
            return
        self._loop.on_readable(sock.fileno(), lambda: self._advance(sock))
        self._loop.call_later(HANDSHAKE_TIMEOUT, lambda: self._drop(sock))
        if len(self.pending) > self._max_pending:
            self._drop(next(iter(self.pending)))

    def drop_pending(self) -> None:
        for sock in list(self.pending):
            self._drop(sock)

    def _advance(self, sock: socket.socket) -> None:
        try:
            complete = self.pending[sock].advance()
        except BlockingIOError:
            return
        except OSError as error:
            self.last_error = error.strerror or str(error)
            if isinstance(error, WrongSecret):
                self.last_refusal = str(error)
                log.debug("refused a connection: %s", error)
            self._drop(sock)
            return
        if complete:
            del self.pending[sock]
            self._loop.on_readable(sock.fileno(), None)
            self._on_authenticated(sock)

    def _drop(self, sock: socket.socket) -> None:
        if self.pending.pop(sock, None):
            self._loop.on_readable(sock.fileno(), None)
            sock.close()
