"""A rank that sums until another is killed: `python -m benchmarks.worker.survivor ADAPTER FOLDER`.

It writes its pid and the time to FOLDER/before after its first allreduce, and to FOLDER/after once
it has finished one in the group that follows the death.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

COUNT = 1024  # of float32


def report(file: Path) -> None:
    line = f"{os.getpid()} {time.monotonic()}\n"
    with file.open("a") as stream:
        stream.write(line)


def heal(folder: Path) -> None:
    import numpy as np

    import ringway

    world, x = ringway.init(), np.ones(COUNT, np.float32)
    world.allreduce(x, "mean")
    report(folder / "before")
    with suppress(ringway.RankFailedError):
        while True:
            world.allreduce(x, "mean")
            world.agree(True)
    world = world.heal()
    assert world.allreduce(np.ones_like(x))[-1] == world.size
    report(folder / "after")


def restart(folder: Path) -> None:
    import torch
    import torch.distributed as dist

    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A store for each restart, or a rank may read the address that its peer had in the last one.
    dist.init_process_group(
        "gloo", (folder / f"store{restarts}").as_uri(), rank=rank, world_size=size
    )
    x = torch.ones(COUNT)
    dist.all_reduce(x)
    assert x[-1] == size
    report(folder / ("after" if restarts else "before"))
    while not restarts:
        dist.all_reduce(x, dist.ReduceOp.MAX)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    {"ringway": heal, "gloo": restart}[sys.argv[1]](Path(sys.argv[2]))
