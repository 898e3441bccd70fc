"""The variables that hold for one machine or one task only."""

from collections.abc import Mapping

# By these an engine says which of a node's GPUs are ours.
OF_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

# By these, ringway, MPI and Lightning would take a rank for a task of srun.
_OF_A_TASK = (
    "SLURM_CPU_BIND",
    "SLURM_GTIDS",
    "SLURM_LOCALID",
    "SLURM_NODEID",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_STEP",
    "SLURM_TASK",
    "PMI_",
    "PMIX_",
)


def without_task(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(_OF_A_TASK)}


def portable(environ: Mapping[str, str]) -> dict[str, str]:
    local = (*OF_GPUS, "HOSTNAME", "SLURMD_NODENAME")
    return {name: value for name, value in without_task(environ).items() if name not in local}
