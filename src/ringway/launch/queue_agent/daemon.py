"""How a queue's server and its agents cut their ties to whoever has booted them."""

import fcntl
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ringway.launch import process_tags

SOCKET = "keeper.sock"

_LOG_LIMIT = 1 << 20
# A starter may ignore these, as under nohup and &.
_INHERITED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGCHLD)


def detach() -> socket.socket:
    """Go on as an orphan that holds nothing of its starter but the socket, which is returned."""
    process_tags.apply(process_tags.SERVICE)  # so that it outlasts a job that has started it
    if os.fork():
        os._exit(0)
    os.chdir("/")
    os.umask(0o077)
    for number in _INHERITED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _redirect(2, os.devnull, os.O_WRONLY)  # whoever reads the starter's must see it end
    return take_stdin()


def take_stdin() -> socket.socket:
    """The socket that is our standard input. Our children get /dev/null in its place."""
    sock = socket.socket(fileno=os.dup(0))
    _redirect(0, os.devnull, os.O_RDONLY)
    return sock


def log_errors_to(path: Path) -> None:
    with suppress(OSError):  # on a full disk, do without
        if path.exists() and path.stat().st_size > _LOG_LIMIT:
            path.replace(f"{path}.old")
        _redirect(2, path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def lock(path: Path, patience: float, needless: Callable[[], bool] = lambda: False) -> int | None:
    """The descriptor that holds the lock, or None once it is `needless`. Raises TimeoutError."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        if needless():
            return None
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process holds {path}, but does not listen")
        time.sleep(0.01)


@contextmanager
def short_address(path: Path) -> Iterator[bytes]:
    """An address has room for 107 bytes, and a path may be longer."""
    descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}".encode()
    finally:
        os.close(descriptor)


def _redirect(descriptor: int, path: str | Path, flags: int) -> None:
    opened = os.open(path, flags, 0o600)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)
    os.set_inheritable(descriptor, True)
