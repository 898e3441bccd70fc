"""Draws a topology: a host's PCI tree, its GPUs' ring, and the network between hosts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ringway.plots import drawing, literal
from ringway.topology.graph import Topology
from ringway.topology.model import Device, DeviceKind, Link, LinkKind, SwitchKind
from ringway.topology.rings import Ring
from ringway.units import format_rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Positions = dict[str, tuple[float, float]]

_FILLS = {
    DeviceKind.HOST: "#fdf0c2",
    DeviceKind.CPU: "#cfe2f7",
    DeviceKind.GPU: "#d3ecc6",
    DeviceKind.NIC: "#e6d7f2",
    DeviceKind.SWITCH: "#ececec",
}
_LINES = {
    LinkKind.SHARED_MEMORY: "#2a6fb5",
    LinkKind.PCIE: "#777777",
    LinkKind.NVLINK: "#3f9a2b",
    LinkKind.ETHERNET: "#b5832a",
    LinkKind.INFINIBAND: "#8352ad",
    LinkKind.GPU_DIRECT: "#2aa5b5",
    LinkKind.DELAY: "#222222",
}
_RING = "#e0541b"
_MAX_NAMES = 24  # in a row of the network or on a ring; more become dots


def save_plot(topology: Topology, ring: Ring, path: Path, title: str) -> None:
    """Save the picture. `ring` indexes `topology.gpus`. A cluster shows its first host."""
    host = next(iter(topology.hosts), "")
    inside = [device for device in topology.devices if device.host == host]
    gpus = [device for device in inside if device.kind is DeviceKind.GPU]
    clustered = len(inside) < len(topology.devices)
    has_tree = len(inside) > 1 or not clustered
    top = ["tree"] * has_tree + ["ring"] * (len(gpus) > 1)
    rows = [top] * bool(top) + [["network"] * max(len(top), 1)] * clustered
    ends = sum(device.kind in (DeviceKind.GPU, DeviceKind.NIC) for device in inside)
    widths = [{"tree": min(max(5, 0.6 * ends), 40), "ring": 5.5}[name] for name in top] or [12]

    with drawing(path, title, sum(widths), 5.5 * len(rows)) as figure:
        panels = figure.subplot_mosaic(rows, width_ratios=widths)  # type: ignore[arg-type]
        for axes in panels.values():
            axes.set_axis_off()
            axes.margins(0.12)
        if "tree" in panels:
            _draw_tree(panels["tree"], topology, inside)
            panels["tree"].set_title("Inside the first host" if clustered else "PCI tree")
        if "ring" in panels:
            _draw_ring(panels["ring"], topology, inside, ring)
        if clustered:
            _draw_network(panels["network"], topology)


def _draw_tree(axes: "Axes", topology: Topology, inside: Sequence[Device]) -> None:
    devices = [device for device in inside if device.switch is not SwitchKind.NVLINK]
    cpus = [device.name for device in devices if device.kind is DeviceKind.CPU]
    names = {device.name for device in devices}
    links = [
        link
        for link in topology.links
        if {link.source, link.target} <= names
        and (link.kind is not LinkKind.NVLINK or link.source in cpus)
    ]
    neighbours = _neighbours((link.source, link.target) for link in links)
    positions: _Positions = {}
    seen, columns = set(cpus), count()

    def place(name: str, depth: int) -> float:
        seen.add(name)
        below = [other for other in neighbours[name] if other not in seen]
        seen.update(below)
        x = fmean([place(other, depth + 1) for other in below] or [next(columns)])
        positions[name] = x, -depth
        return x

    for name in (*cpus, *(device.name for device in devices)):
        if name not in positions:
            place(name, 0)
    floor = min((y for _, y in positions.values()), default=0)
    for device in devices:
        if device.kind in (DeviceKind.GPU, DeviceKind.NIC):
            positions[device.name] = positions[device.name][0], floor
    _draw_links(axes, links, positions)
    for device in devices:
        _draw_device(axes, _caption(device), device.kind, positions[device.name])


def _draw_ring(axes: "Axes", topology: Topology, inside: Sequence[Device], ring: Ring) -> None:
    members = {device.name for device in inside}
    gpus = [topology.gpus[index] for index in ring.order if topology.gpus[index].name in members]
    switches = [device for device in inside if device.switch is SwitchKind.NVLINK]
    positions = _circle(gpus, 1.0) | _circle(switches, 0.4 if len(switches) > 1 else 0)
    nvlinks = [
        link
        for link in topology.links
        if link.kind is LinkKind.NVLINK and link.source in positions and link.target in positions
    ]
    _draw_links(axes, nvlinks, positions)
    order = [topology.gpus[index].name for index in ring.order]
    style = {"arrowstyle": "-|>", "color": _RING, "shrinkA": 16, "shrinkB": 16, "linewidth": 1.5}
    for source, target in zip(order, [*order[1:], order[0]], strict=True):
        # A hop to or from another host points out of the circle.
        if source in positions or target in positions:
            x, y = positions.get(source) or positions[target]
            start, end = (positions.get(name, (1.5 * x, 1.5 * y)) for name in (source, target))
            bend = {"connectionstyle": "arc3,rad=-0.15"}
            axes.annotate("", end, start, arrowprops=style | bend, annotation_clip=False)
    for kind, group in ((DeviceKind.GPU, gpus), (DeviceKind.SWITCH, switches)):
        _draw_group(axes, {_short(device): positions[device.name] for device in group}, kind)
    axes.plot([], [], color=_RING, label=f"ring, {format_rate(ring.bandwidth)} at its slowest")
    _legend(axes)
    axes.set(title="Best ring", aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4))


def _draw_network(axes: "Axes", topology: Topology) -> None:
    """Draw the hosts in the bottom row, and each switch one row up per link from them."""
    node_of = {device.name: device.host or device.name for device in topology.devices}
    links = [link for link in topology.links if node_of[link.source] != node_of[link.target]]
    neighbours = _neighbours((node_of[link.source], node_of[link.target]) for link in links)
    positions: _Positions = {}
    row, kind = list(topology.hosts), DeviceKind.HOST
    for height in count():
        level: _Positions = {name: ((at + 0.5) / len(row), height) for at, name in enumerate(row)}
        _draw_group(axes, level, kind)
        positions |= level
        left = [name for name in dict.fromkeys(node_of.values()) if name not in positions]
        if not left:
            break
        row = [
            name for name in left if any(other in positions for other in neighbours[name])
        ] or left
        kind = DeviceKind.SWITCH
    _draw_links(axes, links, {name: positions[node] for name, node in node_of.items()})
    axes.margins(x=0.02)
    axes.set_title(f"The network of {len(topology.hosts):,} hosts")


def _neighbours(pairs: Iterable[tuple[str, str]]) -> Mapping[str, dict[str, None]]:
    neighbours: dict[str, dict[str, None]] = defaultdict(dict)
    for a, b in pairs:
        neighbours[a][b] = neighbours[b][a] = None
    return neighbours


def _circle(devices: Sequence[Device], radius: float) -> _Positions:
    angles = {each.name: math.tau * at / len(devices) for at, each in enumerate(devices)}
    return {name: (radius * math.sin(to), radius * math.cos(to)) for name, to in angles.items()}


def _draw_links(axes: "Axes", links: Iterable[Link], positions: _Positions) -> None:
    """Draw one line for both directions. Within a kind, faster links are thicker."""
    from matplotlib.collections import LineCollection

    groups: dict[tuple[LinkKind, float, int], set[tuple[tuple[float, float], ...]]] = {}
    for link in links:
        ends = tuple(sorted((positions[link.source], positions[link.target])))
        groups.setdefault((link.kind, link.bandwidth, link.count), set()).add(ends)
    for (kind, bandwidth, bonded), lines in sorted(groups.items()):
        slower = sum(other == kind and rate < bandwidth for other, rate, _ in groups)
        width = min(1.2 + 1.8 * slower, 6) * min(1, max(0.05, 150 / len(lines)))
        label = f"{f'{bonded} x ' if bonded > 1 else ''}{kind}, {format_rate(bandwidth)}"
        axes.add_collection(
            LineCollection(sorted(lines), colors=_LINES[kind], linewidths=width, label=label)
        )
    if groups:
        _legend(axes)


def _legend(axes: "Axes") -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize=9)


def _draw_group(axes: "Axes", positions: _Positions, kind: DeviceKind) -> None:
    if len(positions) > _MAX_NAMES:
        dots = zip(*positions.values(), strict=True)
        axes.plot(*dots, "o", color=_FILLS[kind], markeredgecolor="#555555", markersize=5)
    else:
        for name, at in positions.items():
            _draw_device(axes, literal(name), kind, at)


def _draw_device(axes: "Axes", text: str, kind: DeviceKind, at: tuple[float, float]) -> None:
    axes.plot(*at)  # text alone would not stretch the axes
    box = {"boxstyle": "round,pad=0.35", "facecolor": _FILLS[kind], "edgecolor": "#555555"}
    axes.text(*at, text, ha="center", va="center", size=8, bbox=box, zorder=4)


def _short(device: Device) -> str:
    return device.name.removeprefix(f"{device.host}/")


def _caption(device: Device) -> str:
    if device.kind is DeviceKind.NIC and device.model:
        return literal(device.model)
    has_cores = device.kind is DeviceKind.CPU and bool(device.cpus)
    return literal(_short(device)) + f"\n{len(device.cpus)} CPUs" * has_cores
