"""What this machine offers, apart from GPUs."""

import os

from ringway.launch.queue_agent.messages import NodeResources
from ringway.topology.cpus import cpu_quota, memory_limit, usable_cores


def without_gpus(problem: str = "") -> NodeResources:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min(memory, memory_limit() or memory)
    return NodeResources(usable_cores(), cpu_quota(), memory, problem=problem)
