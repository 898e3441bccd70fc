"""Discovers this machine's topology: GPUs from NVML, and all else from sysfs."""

import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from ringway import nvml
from ringway.settings import load
from ringway.topology import hardware, sysfs
from ringway.topology.builder import HostBuilder
from ringway.topology.graph import Topology
from ringway.topology.matrix import from_matrix
from ringway.topology.model import Device, DeviceKind, Link, LinkKind

_Labels = dict[tuple[str, str], str]
_Pcie = tuple[int, int]  # generation and lanes


def discover(*, root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> Topology:
    """Return this machine's topology. It needs no GPU or driver.

    The GPUs are those that CUDA shows, in CUDA's order. One that does not answer keeps its index,
    and gets a warning.

    Args:
        root: The folder that stands for "/", for reading a copy of another machine's sysfs.
        environ: The source of CUDA_VISIBLE_DEVICES and of the `RINGWAY_*` settings.

    Raises:
        ValueError: A setting has a bad value.
    """
    return from_survey(nvml.survey(environ, load({}, environ).health_deadline), root)


def from_survey(survey: nvml.Survey, root: Path = Path("/")) -> Topology:
    """Return this machine's topology, given the GPUs that NVML has reported."""
    host = socket.gethostname()
    nodes, all_nics = sysfs.numa_nodes(root), sysfs.nics(root)
    gpus = {f"gpu{gpu.index}": gpu for gpu in survey.gpus}
    nics = {f"nic{index}": nic for index, nic in enumerate(nic for nic in all_nics if nic.up)}
    slots = _slots(gpus, nics, nodes, root)
    devices = [
        *(_gpu(name, host, gpu) for name, gpu in gpus.items()),
        *(_nic(name, host, nic) for name, nic in nics.items()),
    ]
    pcie = {name: nic.pcie for name, nic in nics.items() if nic.pcie} | {
        name: (min(gpu.pcie_generation, max(hardware.PCIE_RATES)), gpu.pcie_width or 16)
        for name, gpu in gpus.items()
        if gpu.pcie_generation
    }
    nvlinks, nvswitch = _nvlink_labels(gpus, root)
    linked = {name for pair in nvlinks for name in pair}
    down = ", ".join(nic.name for nic in all_nics if not nic.up)
    inner = from_matrix(
        [_placed(device, slots[device.name], nodes) for device in devices],
        nvlinks,
        pci_labels=_pci_labels(gpus, slots),
        nvswitch=nvswitch,
        generation=next((gpu.generation for gpu in devices if gpu.name in linked), None),
        pcie=max((generation for generation, _ in pcie.values()), default=None),
        name=host,
        assumptions=[f"NICs that are down are left out: {down}."] if down else [],
        warnings=_warnings(survey),
    )
    return _completed(inner, nodes, pcie)


def _gpu(name: str, host: str, gpu: nvml.Gpu) -> Device:
    major, minor = gpu.capability or (0, 0)
    return Device(
        name,
        DeviceKind.GPU,
        host,
        cpus=gpu.cpus,
        uuid=gpu.id,
        bus_id=gpu.bus_id,
        model=gpu.name,
        generation=hardware.generation_of(10 * major + minor).name if major else None,
        memory=gpu.memory,
    )


def _nic(name: str, host: str, nic: sysfs.Nic) -> Device:
    return Device(
        name,
        DeviceKind.NIC,
        host,
        bus_id=nic.slot.path[-1] if nic.slot.path else None,
        model=nic.name,
        rate=nic.rate,
        network=nic.network,
        gpu_direct=nic.rdma,
    )


def _slots(
    gpus: Mapping[str, nvml.Gpu],
    nics: Mapping[str, sysfs.Nic],
    nodes: Mapping[int, sysfs.Node],
    root: Path,
) -> dict[str, sysfs.Slot]:
    """Return each GPU's and NIC's position in the PCI tree, by name."""
    slots = {name: nic.slot for name, nic in nics.items()}
    for name, gpu in gpus.items():
        slot = sysfs.slot_of(gpu.bus_id, root)
        # Sysfs comes first: where a GPU's own memory is a NUMA node, NVML may name that one.
        slots[name] = slot._replace(numa=gpu.numa_node) if slot.numa is None else slot
    if len(nodes) == 1:  # with a single node, the kernel may name none for a device
        [only] = nodes
        slots |= {name: at._replace(numa=only) for name, at in slots.items() if at.numa is None}
    return slots


def _placed(device: Device, slot: sysfs.Slot, nodes: Mapping[int, sysfs.Node]) -> Device:
    node_cpus = next((node.cpus for number, node in nodes.items() if number == slot.numa), ())
    return replace(device, numa=slot.numa, cpus=device.cpus or node_cpus)


def _pci_labels(gpus: Mapping[str, nvml.Gpu], slots: Mapping[str, sysfs.Slot]) -> _Labels:
    labels = {}
    for a, b in combinations(slots, 2):
        from_nvml = gpus[a].ancestors.get(gpus[b].id) if a in gpus and b in gpus else None
        if label := from_nvml or sysfs.label(slots[a], slots[b]):
            labels[a, b] = label
    return labels


def _nvlink_labels(gpus: Mapping[str, nvml.Gpu], root: Path) -> tuple[_Labels, bool]:
    """Return the pairs that NVLink joins, and whether it does so through a switch."""
    whole = {name: gpu for name, gpu in gpus.items() if not gpu.parent}  # MIG has no NVLink
    names = {gpu.bus_id: name for name, gpu in whole.items() if gpu.bus_id}
    direct: Counter[tuple[str, str]] = Counter()
    switched: Counter[str] = Counter()
    for name, gpu in whole.items():
        for link in (link for link in gpu.nvlinks if link.up):
            if link.remote in names:
                direct[name, names[link.remote]] += 1
            elif link.to_switch or (
                link.to_switch is None and (not link.remote or sysfs.is_nvswitch(link.remote, root))
            ):
                switched[name] += 1
    labels = {}
    for a, b in combinations(whole, 2):
        # Either end may report a direct link, so an unresponsive GPU keeps its direct links.
        if count := min(switched[a], switched[b]) or max(direct[a, b], direct[b, a]):
            labels[a, b] = f"NV{count}"
    return labels, len(switched) > 1


def _warnings(survey: nvml.Survey) -> Sequence[str]:
    if survey.problem and not survey.gpus:
        return [f"The GPUs are left out: {survey.problem}."]
    return [
        f"gpu{gpu.index} ({gpu.id}) may have links that are not shown: {gpu.problem}."
        for gpu in survey.gpus
        if gpu.problem
    ]


def _completed(
    inner: Topology, nodes: Mapping[int, sysfs.Node], pcie: Mapping[str, _Pcie]
) -> Topology:
    """Add what labels cannot tell: every NUMA node in full, and each device's own PCIe link."""
    host = HostBuilder(inner.name)
    cpus = {each.name: each for each in inner.devices if each.kind is DeviceKind.CPU}
    for number, node in nodes.items():
        name = f"cpu{number}"
        cpus[name] = Device(name, DeviceKind.CPU, numa=number, cpus=node.cpus, memory=node.memory)
    others = (each for each in inner.devices if each.name not in cpus)
    ordered = sorted(cpus.values(), key=lambda cpu: int(cpu.name.removeprefix("cpu")))
    host.devices += (replace(each, host=host.host) for each in (*ordered, *others))

    def corrected(link: Link) -> Link:
        own = pcie.get(link.source) or pcie.get(link.target)
        if own and link.kind is LinkKind.PCIE:
            return replace(link, bandwidth=hardware.pcie_rate(*own))
        return link

    host.links += (corrected(link) for link in inner.links if {link.source, link.target} - {*cpus})
    host.join_sockets(max((generation for generation, _ in pcie.values()), default=4))
    host.assumptions += inner.assumptions
    host.warnings += inner.warnings
    return host.build(inner.name)
