"""Keeps a GPU monitor posted for as long as the machine has GPUs, or may have."""

from collections.abc import Callable

from msgspec.structs import replace

from ringway.control.loop import Loop, Timers
from ringway.launch.agent.children import Children
from ringway.launch.agent.gpu_monitor_client import GpuMonitorClient
from ringway.launch.queue_agent.machine import without_gpus
from ringway.launch.queue_agent.messages import NodeResources

# Seconds until the next GPU monitor starts:
_RELIEF = 2.0  # if cards are unwatched
_SECOND_LOOK = 60.0  # if a problem may have hidden some


class QueueGpuMonitorClient:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        timers: Timers,
        on_change: Callable[[NodeResources], None],
    ) -> None:
        self.machine: NodeResources | None = None  # once it is known
        self._loop = loop
        self._children = children
        self._timers = timers
        self._on_change = on_change
        self._gpu_monitor: GpuMonitorClient[NodeResources] | None = None
        self._heard = False  # from the present GPU monitor
        timers.call_later(0, self._post)

    def close(self) -> None:
        if self._gpu_monitor is not None:
            self._gpu_monitor.close()

    def _post(self) -> None:
        self._heard = False
        try:
            self._gpu_monitor = GpuMonitorClient(
                self._loop,
                self._children,
                "ringway.launch.queue_agent.sentry",
                NodeResources,
                self._hear,
                self._on_lost,
            )
        except OSError as error:
            self._on_lost(f"cannot start: {error.strerror}")
        else:
            self._gpu_monitor.send(self.machine or without_gpus())

    def _hear(self, machine: NodeResources) -> None:
        self._heard = True
        if machine != self.machine:
            self.machine = machine
            self._on_change(machine)

    def _on_lost(self, how: str) -> None:
        machine = self.machine or without_gpus()
        if machine.gpus or not self._heard:
            machine = replace(machine, problem=f"the health monitor {how}")
            self._hear(machine)
        if machine.problem:
            self._timers.call_later(_RELIEF if machine.gpus else _SECOND_LOOK, self._post)
