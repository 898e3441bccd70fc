"""Unix sockets between the processes of one user.

They have abstract names, so they leave no file behind. Anyone may connect to such a name, so both
ends check the other's user id.
"""

import os
import socket
import struct


def local_address(job: str, role: str) -> bytes:
    """Where `role` (such as "keeper") of a job listens. Names are public, so `job` is hashed."""
    import hashlib  # it loads OpenSSL, which a job's owner can do without

    digest = hashlib.sha256(os.fsencode(f"{os.geteuid()}/{job}")).hexdigest()[:32]
    return f"\0ringway-{role}-{digest}".encode()


def agent_address(job: str, node: int = 0) -> bytes:
    """An engine may have several nodes on one machine."""
    return local_address(job, f"keeper{node or ''}")


def listen(address: bytes) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The next connection, or None if it came from another user."""
    connection, _ = listener.accept()
    if _is_ours(connection):
        return connection
    connection.close()
    return None


def connect(address: bytes) -> socket.socket | None:
    """A connection, or None if nobody listens there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            return None
        raise
    if not _is_ours(connection):
        connection.close()
        raise PermissionError(f"another user listens at @{address[1:].decode()}")
    return connection


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id of the other end of a local connection."""
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return pid, uid


def _is_ours(connection: socket.socket) -> bool:
    return credentials(connection)[1] == os.geteuid()
