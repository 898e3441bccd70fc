"""Marks that tell whose a process is.

A mark is a number set as the soft limit on file locks, which Linux has not enforced since 2.4. It
is inherited through fork, exec, setsid and `env -i` alike.
"""

import os
import resource

_RLIMIT_LOCKS = 10

# Of every queue's server, agent and GPU monitor. They belong to no job, even if one has started them.
SERVICE = 1 << 57


def new() -> int:
    return made_of(os.urandom(7))


def made_of(random: bytes) -> int:
    return int.from_bytes(random[:7]) | 1 << 56


def wear(mark: int) -> None:
    """Pass this mark to the processes started from now on, if the hard limit allows."""
    _, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if hard == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (mark, hard))


def of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:  # it has gone, or is another user's
        return None
