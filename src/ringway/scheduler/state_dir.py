"""The folder of one user's queue on one machine. Machines that share a home have one each."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

from ringway.control import unix
from ringway.files import state_dir
from ringway.launch.queue_agent.daemon import short_address
from ringway.scheduler.records import QueueError


class StateDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder.parents[1]  # as in RINGWAY_STATE_DIR
        self.database = folder / "queue.db"
        self.engine = folder / "engine"
        self.agent = folder / "keeper"
        self.log = folder / "server.log"
        self.reported = folder / "reported"
        self.socket = folder / "server.sock"  # only `stop` removes it
        self.server_lock = folder / "server.lock"

    @classmethod
    def under(cls, root: str | os.PathLike[str] | None) -> Self:
        with explained("the state folder cannot be made"):
            base = Path(state_dir() if root is None else root).absolute()
        return cls(base / "queue" / quote(socket.gethostname(), safe=""))

    def prepare(self) -> None:
        """Make the folder, closed to others, since it holds the environments of jobs."""
        for folder in (self.root, self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.folder.stat().st_uid != os.geteuid():
            raise QueueError(f"{self.folder} belongs to another user; set RINGWAY_STATE_DIR")
        self.folder.chmod(0o700)

    def connect(self) -> socket.socket | None:
        """None if no server listens."""
        with (
            suppress(FileNotFoundError, ConnectionResetError),
            short_address(self.socket) as address,
        ):
            return unix.connect(address)
        return None

    def is_served(self) -> bool:
        if (sock := self.connect()) is not None:
            sock.close()
        return sock is not None

    def listen(self) -> socket.socket:
        """For the holder of `server_lock`."""
        self.socket.unlink(missing_ok=True)
        with short_address(self.socket) as address:
            return unix.listen(address)

    def mark_stopped(self) -> None:
        """Remove the socket of a server that died, so that nobody replaces it unasked."""
        if self.socket.exists():
            with self.server_lock.open("ab") as lock, suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.socket.unlink(missing_ok=True)

    @contextmanager
    def turn_to_start(self) -> Iterator[None]:
        """Clients that find no server take turns, so only the first of them starts one."""
        descriptor = os.open(self.folder / "start.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # another thread may have forked meanwhile
            os.close(descriptor)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn an OSError into a QueueError that starts with `what`."""
    try:
        yield
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        raise QueueError(f"{what}: {where}{error.strerror or error}") from error
