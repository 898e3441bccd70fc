"""The GPUs of a `ringway run` job on this node: getting them, and acting on their failures."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ringway.launch.agent.base import Agent
from ringway.launch.agent.gpu_messages import (
    Allocate,
    Allocated,
    AllocationFailed,
    GpuSnapshot,
    MonitorEvent,
    Reallocate,
    Reallocated,
)
from ringway.launch.agent.gpu_monitor_client import GpuMonitorClient
from ringway.launch.agent.worker_group import WorkerGroup
from ringway.launch.messages import Allocation, Start


class JobGpus:
    """Asks the GPU monitor for a job's GPUs and for spares, and evicts ranks whose GPU fails."""

    def __init__(
        self,
        agent: Agent,
        group: WorkerGroup,
        start: Start,
        on_allocated: Callable[[list[Allocation] | None, Sequence[str]], None],
        warn: Callable[[str], None],
    ) -> None:
        assert start.gpus is not None
        self.failed: dict[str, str] = {}  # the job's GPUs that have failed, and why
        self._group = group
        self._ranks = start.rank_range.ranks
        self._request = start.gpus
        self._on_allocated = on_allocated
        self._warn = warn
        self._by_rank: dict[int, tuple[str, ...]] = {}  # empty until the GPUs are allocated
        self._failed_now: dict[str, str] = {}  # in the last snapshot, spares included
        self._last_loss = ""
        self._monitor = GpuMonitorClient(
            agent, group.timers, start.environment, self._on_event, self._on_lost
        )
        group.restarts.request_gpus = self._reallocate
        self._monitor.request(Allocate(self._request, len(self._ranks)))

    def close(self) -> None:
        self._monitor.stop()

    def _reallocate(self, rank: int) -> None:
        in_use = [gpu for worker in self._group.workers.running for gpu in worker.gpus]
        self._monitor.request(Reallocate(self._request, rank, self._by_rank, in_use))

    def _on_event(self, event: MonitorEvent) -> None:
        match event:
            case GpuSnapshot():
                self._on_snapshot(event)
            case Allocated(allocations, warnings):
                if allocations is None:
                    self.close()
                else:
                    gpus = (allocation.gpus for allocation in allocations)
                    self._by_rank = dict(zip(self._ranks, gpus, strict=True))
                self._on_allocated(allocations, warnings)
            case AllocationFailed(reason):
                self._group.abort_start(reason)
            case Reallocated(rank, new_gpus, reason):
                self._by_rank[rank] = new_gpus or self._by_rank[rank]
                self._group.restarts.on_gpus(rank, new_gpus, reason)

    def _on_snapshot(self, snapshot: GpuSnapshot) -> None:
        ours = {gpu for gpus in self._by_rank.values() for gpu in gpus}
        for gpu, text in snapshot.warnings:
            if gpu is None or gpu in ours:
                self._warn(text)
        self._failed_now = {gpu.uuid: gpu.reasons[0] for gpu in snapshot.gpus if gpu.failed}
        for gpu, reason in self._failed_now.items():
            if gpu in ours:
                self.failed.setdefault(gpu, reason)
                self._group.evict(gpu, reason)

    def _on_lost(self, how: str) -> None:
        if not self._by_rank:
            self.close()
            self._group.abort_start(f"cannot choose GPUs: the health monitor {how}")
            return
        if how != self._last_loss:  # a monitor that keeps failing must not flood the terminal
            self._last_loss = how
            self._warn(f"the health monitor {how}; the job goes on unwatched until it restarts")
        # The next monitor may not see these failures, since the driver reports an Xid only once.
        self._request = replace(self._request, excluded=self._request.excluded | self._failed_now)
        self._group.restarts.on_gpu_monitor_lost()
