"""What the launchers of other libraries tell the processes that they start."""

import contextlib
import os
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ringway.comm.store import Store


class Launched(NamedTuple):
    by: str
    rank: int
    size: int
    job: str  # a name that no other job on this host has, nor an earlier attempt of this one
    local_size: int | None = None


def detect() -> Launched | None:
    """The innermost: people start torchrun with mpirun, and both with srun."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # The run id is often "none", but the port and the folder of an attempt are its own.
        attempt = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
        job = _values("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
        return _read("torchrun", "RANK WORLD_SIZE LOCAL_WORLD_SIZE", f"{job} {attempt}")
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        names = "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE"
        return _read("mpirun", names, _values("PMIX_NAMESPACE", "PMIX_SERVER_URI2"))
    if "MPI_LOCALNRANKS" in os.environ and "PMI_RANK" in os.environ:
        return _read("mpirun", "PMI_RANK PMI_SIZE MPI_LOCALNRANKS", _hydra_proxy())
    if "SLURM_STEP_ID" in os.environ:
        return _srun()
    return None


def torchrun_store() -> "Store":
    from torch.distributed.rendezvous import rendezvous

    store: Store = next(rendezvous("env://"))[0]
    return store


def _srun() -> Launched | None:
    from ringway.comm import slurm, srun

    if not slurm.is_task(os.environ) or srun.is_bystander():
        return None
    return _read(
        "srun", "SLURM_PROCID SLURM_STEP_NUM_TASKS", _values("SLURM_JOB_ID", "SLURM_STEP_ID")
    )


def _read(launcher: str, names: str, job: str) -> Launched:
    with contextlib.suppress(KeyError, ValueError):
        rank, size, *local_size = (int(os.environ[name]) for name in names.split())
        if 0 <= rank < size:
            return Launched(launcher, rank, size, f"{launcher} {job}", *local_size)
    found = ", ".join(f"{name}={os.environ.get(name)!r}" for name in names.split())
    raise ValueError(f"the variables of {launcher} do not name a rank and a size: {found}")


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
