"""Formats one check for `ringway health`: the table of devices, and the advice."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from ringway.cli.output import Styled, make_table, on_terminal, print_table, printable
from ringway.health.advice import chunk_size, power_advice, usable_devices
from ringway.health.ordering import Strategy, ring_order
from ringway.health.status import State, Status
from ringway.units import GiB, format_rate, format_size

if TYPE_CHECKING:
    from rich.console import RenderableType

    from ringway.topology.graph import Topology

_COLUMNS = ("device", "id", "state", "temp", "power", "free memory", "busy", "reasons")
_NUMBERS = _COLUMNS[3:7]
_STYLES = dict(zip(State, ("green", "yellow", "red", "bold red"), strict=True))


class Report:
    """The result of one check. The advice is for the usable GPUs, or the host if it has none."""

    def __init__(
        self, devices: list[Status], topology: "Topology | None", strategy: Strategy, nbytes: int
    ) -> None:
        self._devices, self._strategy = devices, strategy
        self._gpus = [status for status in devices if status.kind == "gpu"]
        self._usable = usable_devices(self._gpus or devices)
        self._chunk = chunk_size(self._usable.devices, nbytes)
        self._power = power_advice(self._gpus)
        self._members = [status for status in self._gpus if status.usable]
        links = None
        if topology is not None and self._members:
            by_uuid = {gpu.uuid: gpu for gpu in topology.gpus}
            if all(status.id in by_uuid for status in self._members):
                links = topology.bandwidths(by_uuid[status.id] for status in self._members)
        self._ring = ring_order(self._members, strategy, bandwidths=links)

    def print(self) -> None:
        print_table(_COLUMNS, map(_row, self._devices), right=_NUMBERS)
        print(self._advice())

    def renderables(self) -> "list[RenderableType]":
        from rich.text import Text

        return [
            make_table(_COLUMNS, map(_row, self._devices), right=_NUMBERS),
            Text(self._advice()),
        ]

    def document(self) -> dict[str, Any]:
        """Return the report as `--json` prints it."""
        ring, bandwidth = self._in_ring_order(), self._ring.bandwidth
        advice = {
            "usable": {"ids": [s.id for s in self._usable.devices], "reason": self._usable.reason},
            "ring": {
                "strategy": self._strategy,
                "order": [status.index for status in ring],
                "ids": [status.id for status in ring],
                "bandwidth": None if bandwidth == math.inf else bandwidth,
                "reason": self._ring.reason if ring else "no usable GPU",
            },
            "chunk": {"bytes": self._chunk.size, "reason": self._chunk.reason},
            "power": {"ids": [s.id for s in self._power.devices], "reason": self._power.reason},
        }
        return {"devices": [entry(status) for status in self._devices], "advice": advice}

    def _in_ring_order(self) -> list[Status]:
        return [self._members[index] for index in self._ring.order]

    def _advice(self) -> str:
        lines = {"usable": self._usable.reason}
        if len(self._members) > 1:
            order = " ".join(str(status.index) for status in self._in_ring_order())
            if self._ring.bandwidth:
                order += f", slowest link {format_rate(self._ring.bandwidth)}"
            lines["ring"] = f"{order} ({self._strategy}: {self._ring.reason})"
        if self._usable.devices:
            lines["chunk"] = f"{format_size(self._chunk.size)} ({self._chunk.reason})"
        if self._gpus:
            lines["power"] = self._power.reason
        return "".join(f"\n{topic:7} {printable(text)}" for topic, text in lines.items())


def entry(status: Status) -> dict[str, Any]:
    """Return a device's object in the JSON output."""
    return dataclasses.asdict(status) | {"usable": status.usable}


def _row(status: Status) -> tuple[object, ...]:
    def shown(value: float | None, unit: str) -> str | None:
        return None if value is None else f"{value:.0f}{unit}"

    readings = status.readings
    power = shown(readings.power, " W")
    if readings.power is not None and readings.power_limit:
        power = f"{readings.power:.0f}/{readings.power_limit:.0f} W"
    memory = None
    if readings.memory_free is not None and readings.memory_total:
        memory = f"{readings.memory_free / GiB:.1f}/{readings.memory_total / GiB:.1f} GiB"
    # A terminal gets as much of a UUID as `drain` needs, to leave room for the reasons.
    short = status.kind == "gpu" and on_terminal() and "unknown" not in status.id
    return (
        "host" if status.kind == "host" else f"GPU {status.index}",
        status.id[:12] if short else status.id,
        Styled(status.state, _STYLES[status.state]),
        shown(readings.temperature, " °C"),
        power,
        memory,
        shown(readings.utilization, "%"),
        "; ".join(status.reasons),
    )
