"""Run one Python job on many processes, with collectives faster than MPI.

The names here are the public interface. The modules below this one are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ringway.errors import (
    DeadlineError,
    Error,
    EvictedError,
    MessageTooLongError,
    MismatchError,
    RankFailedError,
    UnreachableError,
)

if TYPE_CHECKING:
    from ringway.comm.group import Group
    from ringway.comm.job import init
    from ringway.comm.requests import Request, Status
    from ringway.launch.spawning import spawn

__all__ = [
    "DeadlineError",
    "Error",
    "EvictedError",
    "Group",
    "MessageTooLongError",
    "MismatchError",
    "RankFailedError",
    "Request",
    "Status",
    "UnreachableError",
    "init",
    "spawn",
]

# Loaded on first use, so that the launcher and the command line start without NumPy.
_HOMES = {
    "Group": "comm.group",
    "Request": "comm.requests",
    "Status": "comm.requests",
    "init": "comm.job",
    "spawn": "launch.spawning",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

else:
    __version__: str
