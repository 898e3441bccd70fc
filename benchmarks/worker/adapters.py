"""How each library spells the operations, in its fastest form.

A call is source text, as for `timeit`, so that no wrapper stands between the timed loop and the
library. It may use the adapter's `names`, the buffers `x` and `out`, and the other rank, `peer`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Adapter:
    """One rank's access to a library. `wrap` turns an array into what its calls take."""

    rank: int
    size: int
    calls: dict[str, str]
    names: dict[str, Any]
    wrap: Callable[[Array], Any] = lambda array: array


def _methods(target: object, calls: dict[str, str]) -> dict[str, Any]:
    """Return the bound methods that the calls begin with."""
    names = (call.partition("(")[0] for call in calls.values())
    return {name: getattr(target, name) for name in names if hasattr(target, name)}


def ringway(folder: Path) -> Adapter:
    from ringway import init

    world = init()
    calls = {
        "allreduce": "allreduce(x)",
        "allgather": "allgather(x, out=out)",
        "broadcast": "broadcast(x, 0)",
        "reduce-scatter": "reduce_scatter(x, out=out)",
        "alltoall": "alltoall(x, out=out)",
        "barrier": "barrier()",
        "send": "send(x, peer, 0)",
        "recv": "recv(out, peer, 0)",
        "agree": "agree(True)",
    }
    return Adapter(world.rank, world.size, calls, _methods(world, calls))


def mpi(folder: Path) -> Adapter:
    from mpi4py import MPI  # type: ignore[import-not-found]

    world = MPI.COMM_WORLD
    calls = {
        "allreduce": "Allreduce(IN_PLACE, x)",
        "allgather": "Allgather(x, out)",
        "broadcast": "Bcast(x, 0)",
        "reduce-scatter": "Reduce_scatter_block(x, out)",
        "alltoall": "Alltoall(x, out)",
        "barrier": "Barrier()",
        "send": "Send(x, peer, 0)",
        "recv": "Recv(out, peer, 0)",
    }
    names = _methods(world, calls) | {"IN_PLACE": MPI.IN_PLACE}
    # A ready buffer and its type spare mpi4py from inspecting the array in every call.
    return Adapter(world.rank, world.size, calls, names, lambda x: (MPI.buffer(x), MPI.FLOAT))


def pytorch(backend: str, folder: Path) -> Adapter:
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=size)
    calls = {
        "allreduce": "all_reduce(x)",
        "allgather": "all_gather_single(out, x)",
        "broadcast": "broadcast(x, 0)",
        "reduce-scatter": "reduce_scatter_single(out, x)",
        "alltoall": "all_to_all_single(out, x)",
        "barrier": "barrier()",
        "send": "send(x, peer)",
        "recv": "recv(out, peer)",
    }
    return Adapter(rank, size, calls, _methods(dist, calls), torch.from_numpy)


def null_backend(folder: Path) -> Adapter:
    from benchmarks.worker.null_backend import NAME

    return pytorch(NAME, folder)


def deepspeed(folder: Path) -> Adapter:
    import torch
    import torch.distributed as dist
    from deepspeed.ops.op_builder import ShareMemCommBuilder  # type: ignore[import-not-found]

    gloo = pytorch("gloo", folder)
    # DeepSpeed names its shared memory after these two variables, and never removes it.
    os.environ.update(MASTER_ADDR=folder.name, MASTER_PORT="0", LOCAL_SIZE=str(gloo.size))
    try:
        ShareMemCommBuilder().load(verbose=False).initialize(gloo.size, gloo.rank)
        dist.barrier()  # All ranks have now mapped the files.
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_*_{folder.name}_0_*"):
            file.unlink(missing_ok=True)
    names = {"all_reduce": torch.ops.deepspeed.inference_all_reduce_.default}
    return Adapter(gloo.rank, gloo.size, {"allreduce": "all_reduce(x)"}, names, torch.from_numpy)


ADAPTERS = {
    "ringway": ringway,
    "mpi": mpi,
    "gloo": partial(pytorch, "gloo"),
    "torch": partial(pytorch, "ringway"),
    "null": null_backend,
    "deepspeed": deepspeed,
}
