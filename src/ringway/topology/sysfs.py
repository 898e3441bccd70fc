"""Reads the NUMA nodes, the NICs and the PCI tree from sysfs.

`root` stands for "/", so that another machine's files can be read from a copy.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ringway.topology.cpus import parse_cpu_list
from ringway.topology.hardware import MAX_LANES, PCIE_BY_GIGATRANSFERS
from ringway.topology.model import LinkKind

_PCI_PART = re.compile(r"pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_INFINIBAND, _LOOPBACK = "32", "772"  # types of interface
_OTHER_BRIDGE = "0x0680"  # the PCI class of an NVSwitch


class Node(NamedTuple):
    """A NUMA node."""

    cpus: tuple[int, ...]
    memory: int | None  # bytes


class Slot(NamedTuple):
    """A position in the PCI tree."""

    path: tuple[str, ...] = ()  # the host bridge, the bridges below it, and the device
    numa: int | None = None


class Nic(NamedTuple):
    """A network interface, or one port of an RDMA adapter."""

    name: str
    network: LinkKind
    rdma: bool
    up: bool
    rate: float | None  # bytes per second
    slot: Slot
    pcie: tuple[int, int] | None  # generation and lanes


def numa_nodes(root: Path) -> dict[int, Node]:
    """Return the nodes that have CPUs. A kernel without NUMA, or a hidden sysfs, gives one."""
    system = root / "sys/devices/system"
    nodes = {
        int(folder.name.removeprefix("node")): Node(tuple(cpus), _memory(folder / "meminfo"))
        for folder in system.glob("node/node[0-9]*")
        if (cpus := parse_cpu_list(_read(folder / "cpulist")))
    }
    online = parse_cpu_list(_read(system / "cpu/online")) or sorted(os.sched_getaffinity(0))
    return dict(sorted(nodes.items())) or {0: Node(tuple(online), _memory(root / "proc/meminfo"))}


def nics(root: Path) -> list[Nic]:
    """Return the RDMA ports, then other NICs. Virtual ones count only if there is no other."""
    adapters = _entries(root / "sys/class/infiniband")
    interfaces = [
        folder for folder in _entries(root / "sys/class/net") if _read(folder / "type") != _LOOPBACK
    ]
    taken = {(adapter / "device").resolve() for adapter in adapters}
    physical = [
        folder
        for folder in interfaces
        if (folder / "device").exists() and (folder / "device").resolve() not in taken
    ]
    found = [
        *(port for adapter in adapters for port in _ports(adapter)),
        *map(_interface, physical),
    ]
    return found or [nic for nic in map(_interface, interfaces) if nic.up]


def slot_of(bus_id: str | None, root: Path) -> Slot:
    return _slot(root / "sys/bus/pci/devices" / bus_id) if bus_id else Slot()


def is_nvswitch(bus_id: str, root: Path) -> bool:
    return _read(root / "sys/bus/pci/devices" / bus_id / "class").startswith(_OTHER_BRIDGE)


def label(a: Slot, b: Slot) -> str | None:
    """Return the label of `nvidia-smi topo -m` for two slots, or None if it is unknown."""
    if a.path and a.path[0] in b.path:
        pairs = enumerate(zip(a.path[:-1], b.path[:-1], strict=False))
        shared = max(depth + 1 for depth, (one, other) in pairs if one == other)
        if shared == 1:
            return "PHB"
        # Below a switch's upstream port come one of its downstream ports, and the device.
        return "PIX" if max(len(a.path), len(b.path)) - shared <= 2 else "PXB"
    if a.numa is None or b.numa is None:
        return None
    return "NODE" if a.numa == b.numa else "SYS"


def _ports(adapter: Path) -> Iterator[Nic]:
    ports = _entries(adapter / "ports")
    for port in ports:
        infiniband = _read(port / "link_layer") == "InfiniBand"
        gigabits = _number(port / "rate")  # "200 Gb/sec (4X HDR)"
        yield Nic(
            f"{adapter.name}:{port.name}" if len(ports) > 1 else adapter.name,
            LinkKind.INFINIBAND if infiniband else LinkKind.ETHERNET,
            rdma=True,
            up="ACTIVE" in _read(port / "state"),
            rate=gigabits * 1e9 / 8 if gigabits else None,
            slot=_slot(adapter / "device"),
            pcie=_pcie(adapter / "device"),
        )


def _interface(folder: Path) -> Nic:
    megabits = _number(folder / "speed")
    return Nic(
        folder.name,
        LinkKind.INFINIBAND if _read(folder / "type") == _INFINIBAND else LinkKind.ETHERNET,
        rdma=False,
        up=_read(folder / "operstate") in ("up", "unknown"),  # some drivers never say
        rate=megabits * 1e6 / 8 if megabits else None,
        slot=_slot(folder / "device"),
        pcie=_pcie(folder / "device"),
    )


def _function(device: Path) -> Path:
    """Return the PCI function that holds a device. A virtio NIC lies a level below it."""
    folder = device.resolve()
    return next((up for up in (folder, *folder.parents) if _PCI_PART.fullmatch(up.name)), folder)


def _slot(device: Path) -> Slot:
    function = _function(device)
    path = tuple(filter(_PCI_PART.fullmatch, function.parts))
    numa = _number(function / "numa_node")
    return Slot(path if len(path) > 1 else (), None if numa is None else int(numa))


def _pcie(device: Path) -> tuple[int, int] | None:
    function = _function(device)
    generation = PCIE_BY_GIGATRANSFERS.get(_number(function / "current_link_speed") or 0)
    lanes = int(_number(function / "current_link_width") or 0)
    return (generation, lanes) if generation and 0 < lanes <= MAX_LANES else None


def _memory(meminfo: Path) -> int | None:
    total = re.search(r"MemTotal:\s*(\d+) kB", _read(meminfo))
    return int(total[1]) * 1024 if total else None


def _entries(folder: Path) -> list[Path]:
    """Return the subfolders in natural order, with mlx5_2 before mlx5_10."""
    with suppress(OSError):
        found = filter(Path.is_dir, folder.iterdir())
        return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), path.name))
    return []


def _number(path: Path) -> float | None:
    """Return the number that the file starts with, or None. The kernel's -1 means unknown."""
    number = re.match(r"\d+(\.\d+)?", _read(path))
    return float(number[0]) if number else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:  # also for the speed of an interface that is down
        return ""
