"""The addresses of sockets in a queue's folders."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKET = "keeper.sock"


@contextmanager
def short_address(path: Path) -> Iterator[bytes]:
    """An address has room for 107 bytes, and a path may be longer."""
    descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}".encode()
    finally:
        os.close(descriptor)
