"""Reads the host as a device: its memory, its processors' temperature and its network links."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ringway.health.status import Readings

# Disks and chipsets have sensors too, with limits of their own.
_PROCESSOR_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal", "x86_pkg_temp")


def read_host(before: Readings | None = None) -> Readings:
    """Read the host.

    The previous readings, `before`, tell a link that has gone down from one that was never in use.
    """
    total = free = None
    with suppress(OSError):
        memory = psutil.virtual_memory()
        total, free = memory.total, memory.available
    links = None
    with suppress(OSError):
        links = _links(before.links or {} if before else {})
    return Readings(temperature=_temperature(), memory_total=total, memory_free=free, links=links)


def _temperature() -> float | None:
    try:
        sensors = psutil.sensors_temperatures()
    except (OSError, ValueError):
        return None
    found = (sensor.current for name in _PROCESSOR_SENSORS for sensor in sensors.get(name, ()))
    return max((heat for heat in found if heat), default=None)


def _links(known: dict[str, bool]) -> dict[str, bool]:
    """Return whether each interface in use is up. Those in `known` count as in use."""
    addressed = {
        label.partition(":")[0]  # eth0:1 is an alias of eth0
        for label, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and not entry.address.startswith(("fe80:", "169.254."))
    }
    links = {}
    for name, state in sorted(psutil.net_if_stats().items()):
        flags = state.flags.split(",")
        in_use = name in known or (name in addressed and "up" in flags)
        # A bridge such as docker0 is down whenever no container runs.
        idle = not state.isup and Path("/sys/class/net", name, "bridge").exists()
        if in_use and not idle and "loopback" not in flags:
            links[name] = state.isup
    return links
