"""Detects which launcher started this process, and reads the rank and size from its variables."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from ringway.comm.bootstrap import children
from ringway.control import ancestry, launchers
from ringway.control.launchers import (
    HYDRA,
    OPEN_MPI,
    SAGEMAKER,
    SRUN,
    TENSORFLOW,
    TORCH_ENV,
    TORCHRUN,
    Convention,
)
from ringway.settings import MAX_RANKS

HOW_TO_RUN_ALONE = "To run it as a world of one, set RINGWAY_SIZE=1."


class LaunchInfo(NamedTuple):
    """What one convention's variables say. A number that is missing or malformed is None."""

    convention: Convention
    rank: int | None
    size: int | None
    local_size: int | None = None

    def identifying(self, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
        """The variables that identify the rank and its job, with their values."""
        return {name: environ.get(name, "") for name in self.convention.variables}

    def describe(self) -> str:
        """The variables that hold the numbers, as error messages show them."""
        names = filter(
            None, (self.convention.rank, self.convention.size, self.convention.local_size)
        )
        return ", ".join(
            f"{name}={os.environ[name][:200]!r}" if name in os.environ else f"{name} is not set"
            for name in names
        )

    def numbers(self) -> tuple[int, int]:
        """The rank and the size. If they are invalid, raise a ValueError that says what to set."""
        if self.rank is not None and self.size is not None and self.rank < self.size <= MAX_RANKS:
            return self.rank, self.size
        if self.convention is TORCH_ENV:
            needed = "WORLD_SIZE to the number of processes, RANK to one from 0, and MASTER_ADDR"
        else:
            needed = "RINGWAY_RANK, RINGWAY_SIZE, and RINGWAY_ADDRESS to a host:port of rank 0"
        raise ValueError(
            f"the variables of {self.convention.launcher} do not name a rank and a size: "
            f"{self.describe()}. For this process to join its peers, set {needed}. "
            + HOW_TO_RUN_ALONE
        )

    def may_be_alone(self) -> bool:
        """Whether this is the first process of a launcher that does not say how many there are."""
        has_size = bool(os.environ.get(self.convention.size))
        return self.rank == 0 and not has_size and self.local_size in (None, 1)

    def agrees_with(self, other: "LaunchInfo") -> bool:
        """Whether these variables give no rank or size that differs from the other's."""
        return self.rank in (None, other.rank) and self.size in (None, other.size)

    def job_name(self) -> str:
        """A name that no other job on this host has, nor an earlier attempt of this one."""
        if self.convention is TORCHRUN:
            # The run id is often "none", but the port and the folder of an attempt are its own.
            attempt = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
            run = _values("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
            return f"torchrun {run} {attempt}"
        if self.convention is OPEN_MPI:
            return f"mpirun {_values('PMIX_NAMESPACE', 'PMIX_SERVER_URI2')}"
        return f"mpirun {_hydra_proxy()}"


def detect() -> LaunchInfo | None:
    """What the innermost launcher says, or None if no launcher has started this process.

    Launchers can be nested: people start torchrun with mpirun, and both with srun.
    """
    found: list[LaunchInfo] = []
    for convention in _conventions_in_use():
        info = read(convention)
        if not any(_is_redundant(info, earlier) for earlier in found):
            found.append(info)
    if any(one.convention is TORCH_ENV and one.size != 1 for one in found):
        # Ignore a launcher of one process, as in `RANK=1 WORLD_SIZE=2 srun -n 1 python train.py`.
        found = [one for one in found if one.size != 1]
    return _innermost(found) if found else None


def read(convention: Convention) -> LaunchInfo:
    """Read the variables of one convention."""
    if convention in (TENSORFLOW, SAGEMAKER):
        return _read_json(convention)
    rank, size = _number(convention.rank), _number(convention.size)
    # Lightning gives its children no RANK. On its first node, the rank is the local rank.
    if convention is TORCH_ENV and "RANK" not in os.environ and _number("NODE_RANK") == 0:
        rank = _number("LOCAL_RANK")
    return LaunchInfo(convention, rank, size, _number(convention.local_size))


def _conventions_in_use() -> list[Convention]:
    in_use = [one for one in launchers.CONVENTIONS if _is_in_use(one)]
    if SRUN in in_use:
        from ringway.comm.bootstrap import slurm, srun

        if not slurm.is_task(os.environ) or srun.has_no_peers():
            return [one for one in in_use if one not in (SRUN, *launchers.OF_MPI_LIBRARIES)]
    return in_use


def _is_in_use(convention: Convention) -> bool:
    def has(*names: str) -> bool:
        return all(os.environ.get(name, "").strip() for name in names)

    if convention is TORCH_ENV:  # RANK alone may mean something else, such as a matrix's rank
        return has("WORLD_SIZE") or has("RANK", "MASTER_ADDR")
    if convention is HYDRA:
        return has(HYDRA.marker, HYDRA.rank)
    return has(convention.marker) and any(map(has, (convention.rank, convention.size)))


def _is_redundant(info: LaunchInfo, earlier: LaunchInfo) -> bool:
    """Whether `info` can be ignored, given a convention that is earlier in the table."""
    if info.convention in launchers.WITH_RENDEZVOUS:
        return False
    if info.convention is not TORCH_ENV:
        return info.agrees_with(earlier)
    if info.size == 1:
        return True
    if children.has_chosen_rank(TORCH_ENV.rank):
        # torchrun's function API also sets its variables in workers.
        return earlier.convention is TORCHRUN
    # What a rank sets in its own environment is for PyTorch's store, or for its children.
    set_by_program = info.identifying() != info.identifying(ancestry.inherited_variables("self"))
    says_more = info.rank is not None and not set_by_program
    return info.agrees_with(earlier) or (earlier.size != 1 and not says_more)


def _innermost(found: list[LaunchInfo]) -> LaunchInfo:
    """The launcher whose variables were set by the nearest ancestor."""
    if len(found) > 1:
        if children.has_chosen_rank(TORCH_ENV.rank):
            found = [one for one in found if one.convention.rank == TORCH_ENV.rank] or found
        for pid in ancestry.ancestors():
            before = ancestry.inherited_variables(pid)
            if changed := [one for one in found if _has_changed(one, before)]:
                return changed[0]
    return found[0]


def _has_changed(info: LaunchInfo, before: Mapping[str, str]) -> bool:
    # Other launchers set torchrun's RANK and WORLD_SIZE too, so only its marker counts.
    names = [TORCHRUN.marker] if info.convention is TORCHRUN else info.convention.variables
    return any(before.get(name) != os.environ.get(name) for name in names)


def _read_json(convention: Convention) -> LaunchInfo:
    """Work out the rank and the size from the JSON that SageMaker or TensorFlow sets."""
    import json

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if convention is SAGEMAKER:
            hosts = json.loads(os.environ[SAGEMAKER.size])
            return LaunchInfo(convention, hosts.index(os.environ[SAGEMAKER.rank]), len(hosts))
        config = json.loads(os.environ[TENSORFLOW.rank])
        cluster, task = config.get("cluster", {}), config.get("task", {})
        trainers = [
            (role, index)
            for role in ("chief", "master", "worker")
            for index in range(len(cluster.get(role, ())))
        ]
        if (own := (task.get("type"), int(task.get("index", 0)))) not in trainers:
            return LaunchInfo(convention, 0, 1)  # an evaluator or a parameter server
        return LaunchInfo(convention, trainers.index(own), len(trainers))
    return LaunchInfo(convention, None, None)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _values(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)


def _hydra_proxy() -> str:
    """The id of the process that has started all local ranks. MPICH gives the job no name."""
    import psutil

    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if ancestor.name().startswith("hydra_") or "PMI_RANK" not in ancestor.environ():
                return str(ancestor.pid)
    return str(os.getppid())
