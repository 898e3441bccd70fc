"""The presets: NVIDIA's machines of eight GPUs, with the NICs that carry a job's traffic."""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from ringway.topology.graph import Topology
from ringway.topology.hardware import GENERATIONS
from ringway.topology.matrix import from_matrix
from ringway.topology.model import Device, DeviceKind, LinkKind
from ringway.units import GiB

_GPUS = 8


class _Machine(NamedTuple):
    """The parts and the wiring of a preset."""

    model: str
    generation: str
    memory: int
    cores: int  # in each of the two sockets
    nics: int
    branches: int  # PCIe switches, among which the GPUs and NICs are shared out
    in_branch: str  # the label of two devices under one PCIe switch
    in_socket: str  # the label of other pairs on one socket
    nvswitch: bool


_MACHINES = {
    "dgx-v100": _Machine("V100", "volta", 32 * GiB, 20, 4, 4, "PIX", "PHB", nvswitch=False),
    "dgx-a100": _Machine("A100", "ampere", 80 * GiB, 64, 8, 4, "PXB", "NODE", nvswitch=True),
    "dgx-h100": _Machine("H100", "hopper", 80 * GiB, 56, 8, 8, "PXB", "NODE", nvswitch=True),
}
PRESETS = tuple(_MACHINES)

# The hybrid cube mesh is two rings through all the GPUs: one of double links, one of single.
_CUBE_MESH = {"NV2": (0, 3, 2, 1, 5, 6, 7, 4), "NV1": (0, 1, 3, 7, 5, 4, 6, 2)}


def preset(name: str, *, generation: str | None = None, pcie: int | None = None) -> Topology:
    """Build the preset `name`. `generation` and `pcie` put other parts into the same wiring."""
    machine = _MACHINES[name]
    family = GENERATIONS[machine.generation]
    gpus, nics = [], []
    branch = {}
    for index in range(_GPUS):
        gpu = _device(machine, DeviceKind.GPU, index, _GPUS)
        gpus.append(
            replace(gpu, model=None if generation else machine.model, memory=machine.memory)
        )
        branch[gpu.name] = index * machine.branches // _GPUS
    for index in range(machine.nics):
        nic = _device(machine, DeviceKind.NIC, index, machine.nics)
        nics.append(replace(nic, rate=family.nic, network=LinkKind.INFINIBAND))
        branch[nic.name] = index * machine.branches // machine.nics

    def pci_label(a: Device, b: Device) -> str:
        if branch[a.name] == branch[b.name]:
            return machine.in_branch
        return machine.in_socket if a.numa == b.numa else "SYS"

    if machine.nvswitch:
        nvlinks = {(a.name, b.name): f"NV{family.nvlinks}" for a, b in combinations(gpus, 2)}
    else:
        nvlinks = {
            (f"gpu{ring[at - 1]}", f"gpu{ring[at]}"): label
            for label, ring in _CUBE_MESH.items()
            for at in range(_GPUS)
        }
    return from_matrix(
        gpus + nics,
        nvlinks,
        pci_labels={(a.name, b.name): pci_label(a, b) for a, b in combinations(gpus + nics, 2)},
        nvswitch=machine.nvswitch,
        generation=generation or family.name,
        pcie=pcie or family.pcie,
        name=name,
    )


def _device(machine: _Machine, kind: DeviceKind, index: int, count: int) -> Device:
    socket, cores = index * 2 // count, machine.cores
    # Linux numbers the first thread of every core, and then the second.
    cpus = tuple((2 * thread + socket) * cores + at for thread in (0, 1) for at in range(cores))
    return Device(f"{kind}{index}", kind, numa=socket, cpus=cpus)
