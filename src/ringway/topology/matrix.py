"""Builds a host from the matrix of `nvidia-smi topo -m`: a label for each pair of devices.

The labels say how far apart two devices are in the PCI tree. The tree is rebuilt by grouping the
devices into NUMA nodes, those into host bridges, and those into switches.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, count

import rustworkx

from ringway.topology import hardware
from ringway.topology.builder import HostBuilder
from ringway.topology.graph import Topology
from ringway.topology.hardware import GENERATIONS, Generation
from ringway.topology.model import Device, DeviceKind, LinkKind, SwitchKind
from ringway.topology.routing import NODE, PCI_LABELS, PHB, PIX, PXB, SYS
from ringway.units import format_rate

_Pairs = dict[frozenset[str], int]
_Group = list[Device]


def from_matrix(
    devices: Sequence[Device],
    labels: Mapping[tuple[str, str], str],
    *,
    nvswitch: bool | None = None,
    generation: str | None = None,
    pcie: int | None = None,
    pci_labels: Mapping[tuple[str, str], str] | None = None,
    name: str = "",
    assumptions: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Topology:
    """Build a host from these GPUs and NICs, which keep their names, order and fields.

    `labels` has NV#, PIX, PXB, PHB, NODE or SYS for pairs of names, in either order; a pair may be
    missing. `pci_labels` adds where pairs with NVLink are in the PCI tree. `nvswitch` says whether
    NVLinks go to a switch. What is None is guessed, and the guess goes into `assumptions`.
    """
    distances: _Pairs = {}
    nvlinks: _Pairs = {}
    for (a, b), label in (*labels.items(), *(pci_labels or {}).items()):
        if a == b:
            continue
        if label in PCI_LABELS:
            distances[frozenset((a, b))] = PCI_LABELS.index(label)
        elif label.startswith("NV") and label[2:].isdecimal() and int(label[2:]):
            nvlinks[frozenset((a, b))] = int(label[2:])
        else:
            raise ValueError(f"{label!r}, between {a} and {b}, is not a kind of connection")

    host = HostBuilder(next((device.host for device in devices if device.host), "host0"))
    host.assumptions += assumptions
    host.warnings += warnings
    gpus = [device for device in devices if device.kind is DeviceKind.GPU]
    islands = [group for group in _groups(gpus, lambda pair: pair in nvlinks) if len(group) > 1]
    generation = generation or next((gpu.generation for gpu in gpus if gpu.generation), None)
    if generation is not None:
        family = hardware.generation_named(generation)
    else:
        family = _guess_generation(islands, nvlinks, nvswitch)
        if gpus:
            rate = f", with {format_rate(family.nvlink)} for each NVLink" if nvlinks else ""
            host.assumptions.append(f"The GPUs are taken to be {family.name}{rate}.")
    if pcie is None:
        pcie = family.pcie
        if devices:
            host.assumptions.append(f"PCIe links are taken to be generation {pcie}, 16 lanes wide.")

    _add_tree(host, devices, distances, pcie, family)
    for island in islands:
        _add_nvlinks(host, island, nvlinks, family, nvswitch)
    if nvlinks.keys() - distances.keys():
        host.assumptions.append(
            "GPUs with NVLink are taken to share a PCIe switch only where other labels show it."
        )
    return host.build(name)


def _pair(a: Device, b: Device) -> frozenset[str]:
    return frozenset((a.name, b.name))


def _groups(devices: Sequence[Device], joined: Callable[[frozenset[str]], bool]) -> list[_Group]:
    """Return the connected components of the `joined` pairs, all in the given order."""
    graph: rustworkx.PyGraph[Device, None] = rustworkx.PyGraph()
    pairs = combinations(graph.add_nodes_from(devices), 2)
    graph.add_edges_from_no_data([(a, b) for a, b in pairs if joined(_pair(graph[a], graph[b]))])
    components = sorted(map(sorted, rustworkx.connected_components(graph)))
    return [[devices[index] for index in component] for component in components]


def _counts(island: _Group, nvlinks: _Pairs) -> list[list[int]]:
    """Return each GPU's number of NVLinks to each other GPU of its NVLink island."""
    return [[nvlinks.get(_pair(a, b), 0) for b in island if b is not a] for a in island]


def _is_switched(counts: list[list[int]], most: int) -> bool:
    """Guess whether an island has an NVSwitch, given a GPU's `most` links.

    A switch and a mesh print the same labels, but a mesh needs separate links for every peer.
    Meshes have been built of up to four GPUs, with up to six links for a pair.
    """
    if len(counts) < 3 or not all(map(all, counts)):
        return False
    return len(counts) > 4 or max(map(max, counts)) > 6 or max(map(sum, counts)) > most


def _guess_generation(islands: list[_Group], nvlinks: _Pairs, nvswitch: bool | None) -> Generation:
    """Return the most common generation that is wired like this."""
    if not islands:
        return GENERATIONS["ampere"]
    counts = _counts(max(islands, key=len), nvlinks)
    size, widest = len(counts), max(map(max, counts))
    if nvswitch is None:
        nvswitch = _is_switched(counts, GENERATIONS["hopper"].nvlinks)
    total = widest if nvswitch else max(map(sum, counts))
    if widest == 4 and size <= 4:  # a bridge between workstation GPUs, or a board of four A100s
        return GENERATIONS["ampere-rtx" if size == 2 else "ampere"]
    if widest == 8 or (widest == 6 and size in (3, 4) and not nvswitch):  # H800s, or four H100s
        return GENERATIONS["hopper"]
    if total == 4 and size >= 4:
        return GENERATIONS["pascal"]
    return GENERATIONS["volta" if total <= 6 else "ampere" if total <= 12 else "hopper"]


def _add_nvlinks(
    host: HostBuilder, island: _Group, nvlinks: _Pairs, family: Generation, nvswitch: bool | None
) -> None:
    counts = _counts(island, nvlinks)
    complete = all(map(all, counts))
    if nvswitch is None:
        nvswitch = _is_switched(counts, family.nvlinks)
        if nvswitch:
            host.assumptions.append(
                "The NVLinks are taken to go to a switch, so that a GPU's peers share them."
            )
        elif complete and len(island) > 2:
            host.assumptions.append("Each pair of GPUs is taken to have NVLinks of its own.")
    elif nvswitch and not complete:
        host.warnings.append("The NVSwitch joins pairs of GPUs for which no NVLink is listed.")
    totals = [max(row) if nvswitch else sum(row) for row in counts]
    host.check_nvlinks(max(totals), family)
    if nvswitch:
        names = (gpu.name for gpu in island)
        host.add_nvswitch(dict(zip(names, totals, strict=True)), family)
        return
    for a, b in combinations(island, 2):
        if links := nvlinks.get(_pair(a, b)):
            host.join_nvlink(a.name, b.name, links, family)


def _numa_nodes(devices: Sequence[Device], distances: _Pairs) -> list[_Group]:
    """Group devices by NUMA node. Affinities override labels, which may be all alike."""
    affinity: dict[str, object] = {
        each.name: each.numa for each in devices if each.numa is not None
    }
    if not affinity and len({each.cpus for each in devices if each.cpus}) > 1:
        affinity = {each.name: each.cpus for each in devices if each.cpus}
    nodes = [
        [each for each in devices if affinity.get(each.name) == value]
        for value in dict.fromkeys(affinity.values())
    ]
    unplaced = [each for each in devices if each.name not in affinity]
    for group in _groups(unplaced, lambda pair: distances.get(pair, SYS) < SYS):
        # The group joins the nearest node, or failing that a node that no label rules out.
        nearest = [
            min((distances[pair] for pair in pairs if pair in distances), default=NODE + 0.5)
            for pairs in ([_pair(a, b) for a in group for b in node] for node in nodes)
        ]
        if min(nearest, default=SYS) < SYS:
            nodes[nearest.index(min(nearest))] += group
        else:
            nodes.append(group)
    return nodes


def _add_tree(
    host: HostBuilder, devices: Sequence[Device], distances: _Pairs, pcie: int, family: Generation
) -> None:
    """Add the CPUs, host bridges and PCIe switches that the distances imply."""
    rate = hardware.pcie_rate(pcie)

    def within(group: _Group, distance: int) -> list[_Group]:
        return _groups(group, lambda pair: distances.get(pair, SYS) <= distance)

    def switch_under(parent: str) -> str:
        switch = host.add_switch(SwitchKind.PCIE)
        host.join(parent, switch, LinkKind.PCIE, rate)
        return switch

    def add_branch(parent: str, branch: _Group) -> None:
        subgroups = within(branch, PIX)
        if len(branch) > 1:
            parent = switch_under(parent)
        for subgroup in subgroups:
            above = switch_under(parent) if len(subgroups) > 1 else parent
            for device in subgroup:
                host.join(above, device.name, LinkKind.PCIE, rate)

    placed = {}
    spare = (number for number in count() if all(number != each.numa for each in devices))
    for node in _numa_nodes(devices, distances) or [[]]:
        numa = next((each.numa for each in node if each.numa is not None), None)
        cpus = next((each.cpus for each in node if each.cpus), ())
        cpu = host.add_cpu(next(spare) if numa is None else numa, numa, cpus)
        for group in within(node, PHB):
            branches, parent = within(group, PXB), cpu
            if len(branches) > 1:
                parent = host.add_switch(SwitchKind.HOST_BRIDGE)
                host.join(cpu, parent, LinkKind.SHARED_MEMORY, hardware.MEMORY_RATE)
            for branch in branches:
                add_branch(parent, branch)
        for each in node:
            own = each.generation or family.name if each.kind is DeviceKind.GPU else None
            placed[each.name] = replace(
                each, host=host.host, numa=numa, cpus=each.cpus or cpus, generation=own
            )
    host.devices += (placed[each.name] for each in devices)
    host.join_sockets(pcie)
    _report_differences(host, distances)


def _report_differences(host: HostBuilder, distances: _Pairs) -> None:
    """Warn if the tree does not reproduce the labels that it was built from."""
    tree = host.build()
    for pair, distance in distances.items():
        a, b = (tree.device(name) for name in sorted(pair))
        given, found = PCI_LABELS[distance], tree.label(a, b)
        if given == found:
            continue
        if "SYS" in (given, found) and (a.cpus or a.numa is not None) and distance >= PHB:
            host.assumptions.append(
                "Where labels and affinities differ on the sockets, the affinities are believed."
            )
        else:
            host.warnings.append(
                f"No PCI tree fits all the labels: {a.name} to {b.name} is given as {given},"
                f" and is taken as {found}."
            )
            return
