"""Which rank of which job this process is, by its settings and its launcher's variables."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ringway.comm import launchers, secret
from ringway.comm.keepers import ThroughKeepers
from ringway.comm.venues import Approach, AtAddress, OnThisHost
from ringway.settings import JOB_VARIABLE, JOINED_VARIABLE, NODE_VARIABLE, Settings, variable

if TYPE_CHECKING:
    from ringway.comm.store import Store


class Identity(NamedTuple):
    rank: int
    size: int
    venue: Approach | None = None  # where the ranks meet; a world of one needs none
    job: str = ""  # the name under which `ringway run` keeps the job


ALONE = Identity(0, 1)


def identify(settings: Settings, arguments: Collection[str]) -> Identity:
    """`arguments` are the settings that were given to `init`, and so cannot be inherited."""
    job = os.environ.get(JOB_VARIABLE, "")
    is_child = _has_joined_ancestor() or _is_worker()
    # An address in the variables of a launched rank was meant for whatever started the launcher.
    if settings.address and ("address" in arguments or is_child or not job):
        return ALONE if _has_inherited(settings, arguments) else _by_address(settings)
    if job:
        if is_child or not (numbers := _numbers(settings)):
            return ALONE
        spans_nodes = NODE_VARIABLE in os.environ
        venue = ThroughKeepers(job, settings) if spans_nodes else OnThisHost(job)
        return Identity(*numbers, venue, job)
    if launched := launchers.detect():
        return ALONE if is_child else _by_launcher(launched, settings)
    if (numbers := _numbers(settings)) and numbers[1] > 1:
        raise ValueError(
            f"size={settings.size} is set, but no launcher and no address; "
            "use `ringway run -n N`, or set address to a host:port of rank 0"
        )
    return ALONE


def keepers_job(rank: int, size: int) -> str:
    """The job's name, if `ringway run` started this process as that rank of that many."""
    given = (os.environ.get(variable("rank")), os.environ.get(variable("size")))
    is_child = _has_joined_ancestor() or _is_worker()
    return (
        os.environ.get(JOB_VARIABLE, "") if given == (str(rank), str(size)) and not is_child else ""
    )


def keep_children_out(settings: Settings) -> None:
    """They inherit this rank's variables, and must not take its place."""
    os.environ[JOINED_VARIABLE] = f"{os.getpid()} {settings.address}"


def inherited_variables(pid: int | str) -> dict[str, str]:
    """The environment with which a process was started, if it can be read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


def _numbers(settings: Settings) -> tuple[int, int] | None:
    if settings.rank is None and settings.size is None:
        return None
    if settings.rank is None or settings.size is None:
        raise ValueError("the settings rank and size go together, but only one of them is set")
    if settings.rank >= settings.size:
        raise ValueError(f"rank={settings.rank} is not below size={settings.size}")
    return settings.rank, settings.size


def _by_address(settings: Settings) -> Identity:
    assert settings.address is not None
    if numbers := _numbers(settings):
        rank, size = numbers
    elif launched := launchers.detect():
        rank, size = launched.rank, launched.size
    else:
        raise ValueError(f"address={settings.address} is set, but not the settings rank and size")
    if size == 1:
        return ALONE
    return Identity(rank, size, AtAddress(settings.address, secret.find(settings.token)))


def _by_launcher(launched: launchers.Launched, settings: Settings) -> Identity:
    rank, size = launched.rank, launched.size
    if _numbers(settings) not in (None, (rank, size)):
        raise ValueError(
            f"{launched.by} started this process as rank {rank} of {size}, but the settings say "
            f"rank={settings.rank} and size={settings.size}; unset them, or set address too"
        )
    if launched.by == "srun":
        from ringway.comm import slurm, srun

        if size == 1:
            return ALONE
        return Identity(rank, size, srun.InStep(slurm.read_step(os.environ), settings.token))
    if launched.local_size == size:
        return Identity(rank, size, OnThisHost(launched.job))
    if launched.by == "torchrun":
        return by_store(launchers.torchrun_store(), rank, size, settings)
    raise ValueError(
        f"{launched.by} has started this job on several hosts; set address to a host:port of rank 0"
    )


def by_store(store: "Store", rank: int, size: int, settings: Settings) -> Identity:
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank} is not in a job of size={size}")
    if size == 1:
        return ALONE
    from ringway.comm.store import arrange

    return Identity(rank, size, arrange(store, rank, size, settings))


def _has_inherited(settings: Settings, arguments: Collection[str]) -> bool:
    """Whether the place at `settings.address` is not this process's, but an ancestor's."""
    if _is_importing_main():
        return True
    if "rank" in arguments and "address" in arguments:
        return False
    if _has_joined_ancestor():
        return os.environ[JOINED_VARIABLE].partition(" ")[2] == str(settings.address)
    if "rank" in arguments or (parent := worker_parent()) is None:
        return False
    # A worker may have been started before its parent called init().
    parents = inherited_variables(parent)
    return parents.get(variable("rank")) == os.environ.get(variable("rank"))


def _has_joined_ancestor() -> bool:
    return os.environ.get(JOINED_VARIABLE, "").partition(" ")[0] not in ("", str(os.getpid()))


def _is_worker() -> bool:
    """Whether multiprocessing started this process."""
    return _is_importing_main() or worker_parent() is not None


def worker_parent() -> int | None:
    """The id of the process that started this one through multiprocessing, once its work runs."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return None if parent is None else parent.pid


def _is_importing_main() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", 0))
