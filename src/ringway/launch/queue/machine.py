"""What this machine offers, apart from GPUs. `root` stands for "/"."""

import os
from contextlib import suppress
from pathlib import Path

from ringway.launch.queue.messages import Machine
from ringway.topology.cpus import cpu_quota, usable_cores


def without_gpus(problem: str = "") -> Machine:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([memory, *memory_limits(Path("/"))])
    return Machine(usable_cores(), cpu_quota(), memory, problem=problem)


def memory_limits(root: Path) -> list[int]:
    """In bytes: those of our cgroup and its ancestors, under version 1 and version 2."""
    lines, limits = [], []
    with suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        ours = Path(path.lstrip("/"))
        for folder in (ours, *ours.parents):  # in a container, only the last of these may exist
            with suppress(OSError, ValueError):  # "max"
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
                )
    return limits
