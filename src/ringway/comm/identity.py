"""Which rank of which job this process is, by its settings and its launcher's variables."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from ringway.settings import JOB_VARIABLE, JOINED_VARIABLE, Settings


class Identity(NamedTuple):
    rank: int
    size: int
    job: str  # the name under which the ranks meet


ALONE = Identity(0, 1, "")


def identify(settings: Settings, environ: Mapping[str, str] = os.environ) -> Identity:
    job = environ.get(JOB_VARIABLE, "")
    if job and is_child_of_rank(environ):
        return ALONE
    if settings.rank is None and settings.size is None:
        return ALONE
    if settings.rank is None or settings.size is None:
        raise ValueError("the settings rank and size go together, but only one of them is set")
    if settings.rank >= settings.size:
        raise ValueError(f"rank={settings.rank} is not below size={settings.size}")
    if settings.size > 1 and not job:
        raise ValueError(f"size={settings.size} is set, but no launcher; use `ringway run -n N`")
    return Identity(settings.rank, settings.size, job)


def is_child_of_rank(environ: Mapping[str, str]) -> bool:
    """Such a process has inherited the rank's variables, and must not take its place."""
    if environ.get(JOINED_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return True
    # A worker may have been started before its parent called init().
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return False
    importing_main = getattr(multiprocessing.current_process(), "_inheriting", False)
    return importing_main or multiprocessing.parent_process() is not None
