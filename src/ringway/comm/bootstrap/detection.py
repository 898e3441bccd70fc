"""Reads from the launchers' variables which rank of how many this process was started as."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from ringway.comm.bootstrap import ancestry, children
from ringway.control import launchers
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


class Launched(NamedTuple):
    """What one convention's variables say. A number that is missing or malformed is None."""

    by: Convention
    rank: int | None
    size: int | None
    local_size: int | None = None

    def place(self, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
        return {name: environ.get(name, "") for name in self.by.place}

    def variables(self) -> str:
        """As messages show them."""
        names = filter(None, (self.by.rank, self.by.size, self.by.local_size))
        return ", ".join(
            f"{name}={os.environ[name][:200]!r}" if name in os.environ else f"{name} is not set"
            for name in names
        )

    def numbers(self) -> tuple[int, int]:
        """The rank and the size, or a ValueError that says what to set."""
        if self.rank is not None and self.size is not None and self.rank < self.size <= MAX_RANKS:
            return self.rank, self.size
        if self.by is TORCH_ENV:
            needed = "WORLD_SIZE to the number of processes, RANK to one from 0, and MASTER_ADDR"
        else:
            needed = "RINGWAY_RANK, RINGWAY_SIZE, and RINGWAY_ADDRESS to a host:port of rank 0"
        raise ValueError(
            f"the variables of {self.by.launcher} do not name a rank and a size: "
            f"{self.variables()}. For this process to join its peers, set {needed}. "
            + HOW_TO_RUN_ALONE
        )

    def may_be_alone(self) -> bool:
        """Whether this is the first process of a launcher that does not say how many there are."""
        has_size = bool(os.environ.get(self.by.size))
        return self.rank == 0 and not has_size and self.local_size in (None, 1)

    def repeats(self, other: "Launched") -> bool:
        """Whether these variables say nothing that contradicts the other ones."""
        return self.rank in (None, other.rank) and self.size in (None, other.size)

    def job(self) -> str:
        """A name that no other job on this host has, nor an earlier attempt of this one."""
        if self.by is TORCHRUN:
            # The run id is often "none", but the port and the folder of an attempt are its own.
            attempt = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
            run = _values("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
            return f"torchrun {run} {attempt}"
        if self.by is OPEN_MPI:
            return f"mpirun {_values('PMIX_NAMESPACE', 'PMIX_SERVER_URI2')}"
        return f"mpirun {_hydra_proxy()}"


def detect() -> Launched | None:
    """The innermost launcher's word: people start torchrun with mpirun, and both with srun."""
    found: list[Launched] = []
    for convention in _conventions_in_use():
        launched = read(convention)
        if not any(_gives_way(launched, earlier) for earlier in found):
            found.append(launched)
    if any(one.by is TORCH_ENV and one.size != 1 for one in found):
        # As in `RANK=1 WORLD_SIZE=2 srun -n 1 python train.py`.
        found = [one for one in found if one.size != 1]
    return _innermost(found) if found else None


def read(convention: Convention) -> Launched:
    if convention in (TENSORFLOW, SAGEMAKER):
        return _read_json(convention)
    rank, size = _number(convention.rank), _number(convention.size)
    # Lightning gives its children no RANK. On its first node, that is the local one.
    if convention is TORCH_ENV and "RANK" not in os.environ and _number("NODE_RANK") == 0:
        rank = _number("LOCAL_RANK")
    return Launched(convention, rank, size, _number(convention.local_size))


def _conventions_in_use() -> list[Convention]:
    in_use = [one for one in launchers.CONVENTIONS if _is_in_use(one)]
    if SRUN in in_use:
        from ringway.comm.bootstrap import slurm, srun

        if not slurm.is_task(os.environ) or srun.is_bystander():
            return [one for one in in_use if one not in (SRUN, *launchers.OF_MPI_LIBRARIES)]
    return in_use


def _is_in_use(convention: Convention) -> bool:
    def has(*names: str) -> bool:
        return all(os.environ.get(name, "").strip() for name in names)

    if convention is TORCH_ENV:  # RANK alone may be a matrix's
        return has("WORLD_SIZE") or has("RANK", "MASTER_ADDR")
    if convention is HYDRA:
        return has(HYDRA.sign, HYDRA.rank)
    return has(convention.sign) and any(map(has, (convention.rank, convention.size)))


def _gives_way(launched: Launched, earlier: Launched) -> bool:
    """Whether `launched` can be ignored, given a convention that is earlier in the table."""
    if launched.by in launchers.WITH_RENDEZVOUS:
        return False
    if launched.by is not TORCH_ENV:
        return launched.repeats(earlier)
    if launched.size == 1:
        return True
    if children.has_chosen_rank(TORCH_ENV.rank):
        return earlier.by is TORCHRUN  # whose function API also sets its variables in workers
    # What a rank sets in its own environment is for PyTorch's store, or for its children.
    is_own = launched.place() != launched.place(ancestry.inherited_variables("self"))
    says_more = launched.rank is not None and not is_own
    return launched.repeats(earlier) or (earlier.size != 1 and not says_more)


def _innermost(found: list[Launched]) -> Launched:
    """The one whose variables were set last, on the way from the ancestors to this process."""
    if len(found) > 1:
        if children.has_chosen_rank(TORCH_ENV.rank):
            found = [one for one in found if one.by.rank == TORCH_ENV.rank] or found
        for pid in ancestry.ancestors():
            before = ancestry.inherited_variables(pid)
            if changed := [one for one in found if _has_changed(one, before)]:
                return changed[0]
    return found[0]


def _has_changed(launched: Launched, before: Mapping[str, str]) -> bool:
    # Other launchers set torchrun's RANK and WORLD_SIZE too, so only its own variable tells.
    names = [TORCHRUN.sign] if launched.by is TORCHRUN else launched.by.place
    return any(before.get(name) != os.environ.get(name) for name in names)


def _read_json(convention: Convention) -> Launched:
    import json

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if convention is SAGEMAKER:
            hosts = json.loads(os.environ[SAGEMAKER.size])
            return Launched(convention, hosts.index(os.environ[SAGEMAKER.rank]), len(hosts))
        config = json.loads(os.environ[TENSORFLOW.rank])
        cluster, task = config.get("cluster", {}), config.get("task", {})
        trainers = [
            (role, index)
            for role in ("chief", "master", "worker")
            for index in range(len(cluster.get(role, ())))
        ]
        if (own := (task.get("type"), int(task.get("index", 0)))) not in trainers:
            return Launched(convention, 0, 1)  # an evaluator or a parameter server
        return Launched(convention, trainers.index(own), len(trainers))
    return Launched(convention, None, None)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _values(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)


def _hydra_proxy() -> str:
    """MPICH puts no name of the job in the environment, but one process starts all its ranks."""
    import psutil

    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if ancestor.name().startswith("hydra_") or "PMI_RANK" not in ancestor.environ():
                return str(ancestor.pid)
    return str(os.getppid())
