"""The table of launchers, and the variables through which each gives a process its rank.

`import ringway` loads this file, so it imports nothing. Variables that a batch script, a shell in
an allocation or a task of an array also has are not listed: they do not say that it has peers.
"""


class Convention:
    """The names of the variables that one launcher sets. Those in `job` tell its jobs apart."""

    def __init__(
        self,
        launcher: str,
        rank: str,
        size: str = "",
        local_size: str = "",
        *,
        marker: str = "",
        job: tuple[str, ...] = (),
    ) -> None:
        self.launcher = launcher
        self.rank = rank
        self.size = size
        self.local_size = local_size
        self.marker = marker or rank  # set only if this launcher has started the process
        # Two processes with equal values of these have been told to be the same rank of one job.
        self.variables = tuple(dict.fromkeys(filter(None, (rank, size, self.marker, *job))))


RINGWAY = Convention("ringway run", "RINGWAY_RANK", "RINGWAY_SIZE", marker="RINGWAY_JOB")
TORCHRUN = Convention(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    marker="TORCHELASTIC_RUN_ID",
    job=("TORCHELASTIC_ERROR_FILE",),
)
OPEN_MPI = Convention(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    job=("PMIX_NAMESPACE",),
)
HYDRA = Convention("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", marker="MPI_LOCALNRANKS")
SRUN = Convention(
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", marker="SLURM_STEP_ID", job=("SLURM_JOB_ID",)
)

# These launchers give the ranks a way to find each other.
WITH_RENDEZVOUS = (RINGWAY, TORCHRUN, OPEN_MPI, HYDRA, SRUN)

# PyTorch's env://, which Kubeflow, DeepSpeed, Lightning and many scripts follow.
TORCH_ENV = Convention(
    "the launcher", "RANK", "WORLD_SIZE", marker="WORLD_SIZE", job=("LOCAL_RANK",)
)

# srun sets these too, where a site has configured it to.
OF_MPI_LIBRARIES = (
    Convention("a PMI launcher", "PMI_RANK", "PMI_SIZE", marker="PMI_SIZE"),
    Convention("a PMI launcher", "PMI_RANK"),
    Convention("Cray PALS", "PALS_RANKID", local_size="PALS_LOCAL_SIZE"),
    Convention("aprun", "ALPS_APP_PE"),
    Convention("a PMIx launcher", "PMIX_RANK"),
)

# These two hold JSON, from which the rank and the size are worked out.
TENSORFLOW = Convention("a TensorFlow launcher", "TF_CONFIG")
SAGEMAKER = Convention("SageMaker", "SM_CURRENT_HOST", "SM_HOSTS", marker="SM_HOSTS")

# If one launcher sets the variables of several conventions, the earliest in this list counts.
CONVENTIONS = (
    *WITH_RENDEZVOUS,
    TORCH_ENV,
    Convention("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Convention("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    Convention("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    Convention("Horovod", "HOROVOD_RANK", "HOROVOD_SIZE"),
    *OF_MPI_LIBRARIES,
    Convention("a PaddlePaddle launcher", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    Convention("a JAX launcher", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    TENSORFLOW,
    # These start one process on each node.
    Convention("Kubeflow", "PROCESS_ID", "NUM_PROCESSES", marker="COORDINATOR_PORT"),
    Convention("Kubeflow", "PET_NODE_RANK", "PET_NNODES", marker="PET_NNODES"),
    SAGEMAKER,
    Convention("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    Convention("SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
)
