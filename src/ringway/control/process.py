"""Starts ringway's own processes. It imports little, so it can be used early.

Each has a session of its own, out of the terminal's reach. Its standard input is a socket to its
starter, so either side finds out when the other has gone.
"""

import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

# The starter may have found ringway through a path that only it knows.
HOME = __file__.rsplit("/", 3)[0]

# Imports make no garbage, and looking for some would only delay the start.
_PROGRAM = (
    "import gc, sys; sys.path.append(sys.argv.pop()); "
    "gc.disable(); import {} as m; gc.freeze(); gc.enable(); m.main()"
)

Booted = tuple[subprocess.Popen[bytes], socket.socket]


def program(module: str, *arguments: str) -> list[str]:
    """The command that runs a module's `main`."""
    # -P, or a signal.py in the working directory would stand in for the real one.
    return [sys.executable, "-P", "-c", _PROGRAM.format(module), *arguments, HOME]


def boot(module: str) -> Booted:
    """Run a module's `main`. The socket leads to its standard input."""
    return start(program(module))


def start(
    command: Sequence[str], *, env: Mapping[str, str] | None = None, stderr: int | None = None
) -> Booted:
    ours, theirs = socket.socketpair()
    theirs.setblocking(True)  # whatever default timeout the user has set
    with theirs:
        try:
            return start_on(theirs, command, env=env, stderr=stderr), ours
        except OSError:
            ours.close()
            raise


def start_on(
    stdin: socket.socket,
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None,
    stderr: int | None,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=stdin.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=env,
        start_new_session=True,
    )
