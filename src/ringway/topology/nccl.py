"""Reads NCCL's topology XML: a dump (NCCL_TOPO_DUMP_FILE) or a cloud vendor's file of hints."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ringway.text import printable
from ringway.topology import hardware
from ringway.topology.builder import HostBuilder
from ringway.topology.elements import Element, parse
from ringway.topology.graph import Topology
from ringway.topology.hardware import GENERATIONS, Generation
from ringway.topology.model import Device, DeviceKind, LinkKind, SwitchKind

_USUAL_GPU_BY_PCIE = {4: "ampere", 5: "hopper", 6: "blackwell"}
_GPU_BY_DEVICE_ID = {"0x1d": "volta", "0x20": "ampere", "0x23": "hopper", "0x29": "blackwell"}
_GPU_VENDORS = ("", "0x10de", "0x1002")  # others of the display class are a server's console
_NVLINK_TO_CPU = "0x068001"
_MAX_ELEMENTS = 256  # of one kind
# This matches Linux's names for physical interfaces, and for bonds of them.
_CABLED = re.compile(r"(?:eth|em|ib|hsn|bond|team)\d+|(?:en|ib)[opsxPX]\w+|p\d+p\d+")


class _Endpoint(NamedTuple):
    """A GPU or a NIC that has no name yet, since its number depends on all the others."""

    element: Element  # its <gpu> or <net>, which a file of hints does not have
    device: Device
    cpu: str
    parent: str
    rate: float


def read_nccl(
    text: str,
    path: str,
    *,
    generation: str | None = None,
    pcie: int | None = None,
    nvswitch: bool | None = None,
) -> Topology:
    """Read the first host of an NCCL topology file. Raises FileError."""
    return _Reader(parse(text, path, "system"), generation, pcie).read(nvswitch).build(path)


class _Reader:
    """Walks the XML tree, and adds what it finds to a `HostBuilder`."""

    def __init__(self, system: Element, generation: str | None, pcie: int | None) -> None:
        self.host = HostBuilder()
        self.system = system
        self.gpus: list[_Endpoint] = []
        self.nics: list[_Endpoint] = []
        self.bus_lines: dict[str, int] = {}
        for tag in ("cpu", "pci", "net"):
            for extra in list(system.below(tag))[_MAX_ELEMENTS:]:
                raise extra.error(f"there are more than {_MAX_ELEMENTS} <{tag}> elements")
        stated = max(filter(None, map(_pcie_generation, system.below("pci"))), default=None)
        self.ignored_nets = self._ignored_nets()
        self.family = self._generation(generation, stated or pcie)
        self.pcie = pcie or stated or self.family.pcie  # for the links that state none
        self.pcie_given = pcie is not None

    def read(self, nvswitch: bool | None) -> HostBuilder:
        sockets = self.system.all("cpu")
        if not sockets:
            raise self.system.error("<system> holds no <cpu>")
        ours = [each for each in sockets if each.get("host_hash") == sockets[0].get("host_hash")]
        if len(ours) < len(sockets):
            self.host.warnings.append("The file describes several hosts. Only the first is read.")
        cpus: dict[int | None, Device] = {}
        for socket in ours:
            numa = socket.number("numaid")
            numa = numa if numa is not None and numa >= 0 else None
            if numa not in cpus:
                number = _MAX_ELEMENTS if numa is None and len(ours) > 1 else numa or 0
                self.host.add_cpu(number, numa, _cores(socket))
                cpus[numa] = self.host.devices[-1]
            self._add_children(socket, cpus[numa].name, cpus[numa])
        self.host.join_sockets(self.pcie)

        gpus = _named(self.gpus, "gpu")
        for endpoint in (*gpus, *_named(self.nics, "nic")):
            self.host.devices.append(endpoint.device)
            coherent = self._coherent_rate(endpoint.element)
            if coherent:
                self.host.join(endpoint.cpu, endpoint.device.name, LinkKind.SHARED_MEMORY, coherent)
            if not coherent or endpoint.parent != endpoint.cpu:
                self.host.join(endpoint.parent, endpoint.device.name, LinkKind.PCIE, endpoint.rate)
        self._add_nvlinks(gpus, nvswitch)
        return self.host

    def _ignored_nets(self) -> set[Element]:
        """Return the <net> elements of virtual or merged interfaces, which are no NICs.

        If all interfaces are virtual, the first one is kept.
        """
        nets = list(self.system.below("net"))
        names = {net.get("name") for net in nets}
        on_bus = {net for pci in self.system.below("pci") for net in pci.below("net")}
        virtual = [net for net in nets if net not in on_bus and _is_virtual(net)]
        if len(virtual) == len(nets):
            del virtual[:1]
        if virtual:
            listed = ", ".join(dict.fromkeys(net.get("name") for net in virtual))
            self.host.assumptions.append(
                f"These interfaces are taken to be virtual, and left out: {printable(listed):.200}."
            )
        # NCCL may list a NIC's ports one by one, and again merged, as in "mlx5_0+mlx5_1".
        merged = (net for net in nets if "+" in net.get("name"))
        return {*virtual, *(net for net in merged if names >= set(net.get("name").split("+")))}

    def _generation(self, given: str | None, pcie: int | None) -> Generation:
        # On AMD's GPUs, which have `gcn`, `sm` is no compute capability.
        nvidia = (gpu for gpu in self.system.below("gpu") if not gpu.get("gcn"))
        sms = [sm for gpu in nvidia if (sm := gpu.number("sm"))]
        stated = hardware.generation_of(min(sms)) if sms else None
        if given is not None:
            family = hardware.generation_named(given)
            if stated not in (None, family):
                self.host.warnings.append(
                    f"The GPUs are taken as {family.name}, though the file has sm={min(sms)}."
                )
            return family
        if stated:
            return stated
        gpus = [pci for pci in self.system.below("pci") if _is_gpu(pci)]
        for gpu in gpus:
            if name := _GPU_BY_DEVICE_ID.get(gpu.get("device").lower()[:4]):
                break
        else:
            name = _USUAL_GPU_BY_PCIE.get(pcie or 4, "volta")
        if gpus:
            self.host.assumptions.append(f"The GPUs are taken to be {name}.")
        return GENERATIONS[name]

    def _add_children(self, element: Element, parent: str, cpu: Device) -> None:
        for child in element.children:
            if child.tag == "pci":
                self._add_pci(child, parent, cpu)
            elif child.tag == "nic":  # a virtual one, with no place on the bus
                self._add_nic(child, parent, cpu, None, hardware.MEMORY_RATE)
            elif child.tag == "gpu":
                raise child.error("a <gpu> belongs inside the <pci> of that GPU")

    def _add_pci(self, pci: Element, parent: str, cpu: Device) -> None:
        bus_id = _bus_id(pci.get("busid"))
        if bus_id in self.bus_lines:
            raise pci.error(f"the bus id {bus_id} is also on line {self.bus_lines[bus_id]}")
        if bus_id:
            self.bus_lines[bus_id] = pci.line
        if _is_gpu(pci):
            # Several <gpu> elements are ranks or partitions on one GPU.
            element = next(iter(pci.all("gpu")), pci)
            gpu = replace(_device_under(cpu, DeviceKind.GPU, bus_id), generation=self.family.name)
            self.gpus.append(_Endpoint(element, gpu, cpu.name, parent, self._rate(pci)))
        elif pci.all("pci"):
            switch = self.host.add_switch(SwitchKind.PCIE)
            self.host.join(parent, switch, LinkKind.PCIE, self._rate(pci))
            self._add_children(pci, switch, cpu)
            if (_pcie_generation(pci), pci.number("link_width")) == (1, 1):
                self.host.warnings.append(
                    "A PCIe switch has one lane of generation 1, which is believed."
                    " Virtual machines state that for switches that are much faster."
                )
        elif pci.all("nic") or pci.all("net") or pci.get("class").startswith(("0x02", "0x0c06")):
            self._add_nic(pci, parent, cpu, bus_id, self._rate(pci))
        elif not pci.get("class"):
            self.host.warnings.append("PCI devices that state no class are left out.")

    def _add_nic(
        self, element: Element, parent: str, cpu: Device, bus_id: str | None, rate: float
    ) -> None:
        nets = list({net.get("name") or net.line: net for net in element.below("net")}.values())
        ports = [net for net in nets if net not in self.ignored_nets]
        if nets and not ports:
            return
        if len(ports) > 1:  # they share the NIC's PCIe link
            above, parent = parent, self.host.add_switch(SwitchKind.PCIE)
            self.host.join(above, parent, LinkKind.PCIE, rate)
        kinds = {"0x0207": LinkKind.INFINIBAND, "0x0c06": LinkKind.INFINIBAND}
        for port in ports or [element]:
            megabits = max(port.number("speed") or 0, 0)
            nic = replace(
                _device_under(cpu, DeviceKind.NIC, bus_id),
                model="".join(filter(str.isprintable, port.get("name"))) or None,
                rate=megabits * 1e6 / 8 or None,
                network=kinds.get(element.get("class")[:6], LinkKind.ETHERNET),
                gpu_direct=port.get("gdr") != "0",
            )
            self.nics.append(_Endpoint(port, nic, cpu.name, parent, rate))

    def _rate(self, pci: Element) -> float:
        generation, lanes = _pcie_generation(pci), pci.number("link_width") or 0
        if not 0 < lanes <= hardware.MAX_LANES:
            lanes = 0
        if not lanes or not (generation or self.pcie_given):
            self.host.assumptions.append(
                f"PCIe links are taken to be generation {self.pcie} and 16 lanes wide,"
                " where the file does not say."
            )
        return hardware.pcie_rate(generation or self.pcie, lanes or 16)

    def _coherent_rate(self, gpu: Element) -> float:
        """Return the rate of a GPU's direct link to the CPU: Grace's C2C, POWER's NVLink."""
        c2c = sum((each.number("bw") or 0) * 1e6 * _count(each) for each in gpu.all("c2c"))
        links = (each for each in gpu.all("nvlink") if each.get("tclass") == _NVLINK_TO_CPU)
        return max(c2c, 0) + sum(map(_count, links)) * self.family.nvlink

    def _add_nvlinks(self, gpus: list[_Endpoint], nvswitch: bool | None) -> None:
        warn = self.host.warnings.append
        names = {gpu.device.bus_id: gpu.device.name for gpu in gpus if gpu.device.bus_id}
        switched: Counter[str] = Counter()
        direct: Counter[tuple[str, str]] = Counter()
        elements = {}
        for gpu in gpus:
            name = gpu.device.name
            if gpu.element.all("xgmi"):
                warn("AMD's XGMI links are not modelled, and are left out.")
            for link in gpu.element.all("nvlink"):
                target, kind = _bus_id(link.get("target")), link.get("tclass")
                if target is None:
                    raise link.error("<nvlink> has no target")
                if not self.family.nvlinks:
                    raise link.error(f"{name} has NVLinks, but {self.family.name} GPUs have none")
                if names.get(target) == name:
                    warn("NVLinks that point at their own GPU are left out.")
                elif target in names:
                    direct[name, names[target]] += _count(link)
                    elements[name, names[target]] = link
                elif kind.startswith("0x03"):
                    warn("NVLinks to GPUs that are not in the file are left out.")
                elif kind != _NVLINK_TO_CPU:
                    switched[name] += _count(link)

        totals = switched.copy()
        for (a, b), count in direct.items():
            totals[a] += count
            if (b, a) not in direct:
                warn("NVLinks that only one of their GPUs lists are taken to work both ways.")
            elif direct[b, a] != count:
                raise elements[a, b].error(
                    f"{a} has {count} NVLinks to {b},"
                    f" but line {elements[b, a].line} has {direct[b, a]} for the way back"
                )
            if a < b or (b, a) not in direct:
                self.host.join_nvlink(a, b, count, self.family)
        self.host.check_nvlinks(max(totals.values(), default=0), self.family)
        if len(gpus) > 1 and not switched and not direct:
            if nvswitch:
                switched.update({gpu.device.name: self.family.nvlinks for gpu in gpus})
                self.host.assumptions.append(
                    f"Each GPU is taken to have {self.family.nvlinks} NVLinks to the switch."
                )
            elif not any(gpu.element.tag == "gpu" for gpu in gpus):
                self.host.assumptions.append(
                    "The file holds only the PCI tree, so the GPUs are taken to have no NVLinks."
                )
        if switched:
            self.host.add_nvswitch(switched, self.family)
            if len(switched) < len(gpus):
                warn("Only some of the GPUs have links to the NVSwitch.")


def _named(endpoints: list[_Endpoint], prefix: str) -> list[_Endpoint]:
    """Sort and name the endpoints: by their `dev` if all have one, or else by bus id."""
    numbers = [endpoint.element.number("dev") for endpoint in endpoints]
    numbered: dict[int, _Endpoint] = {}
    for number, endpoint in zip(numbers, endpoints, strict=True):
        if number is not None and number >= 0:
            if number in numbered and prefix == "gpu":
                line = numbered[number].element.line
                raise endpoint.element.error(f"GPU {number} is also on line {line}")
            numbered[number] = endpoint
    if len(numbered) < len(endpoints):
        numbered = dict(
            enumerate(sorted(endpoints, key=lambda endpoint: endpoint.device.bus_id or "~"))
        )
    return [
        endpoint._replace(device=replace(endpoint.device, name=f"{prefix}{number}"))
        for number, endpoint in sorted(numbered.items())
    ]


def _device_under(cpu: Device, kind: DeviceKind, bus_id: str | None) -> Device:
    return Device("", kind, cpu.host, cpu.numa, cpu.cpus, bus_id=bus_id)


def _is_gpu(pci: Element) -> bool:
    display = pci.get("class").startswith("0x03") and pci.get("vendor").lower() in _GPU_VENDORS
    return display or bool(pci.all("gpu"))


def _is_virtual(net: Element) -> bool:
    """Return whether an interface off the bus is a bridge, tunnel, VLAN or container's."""
    rdma = net.get("gdr") == "1" or bool(net.number("port"))
    return bool(net.get("name")) and not rdma and not _CABLED.fullmatch(net.get("name"))


def _bus_id(text: str) -> str | None:
    """Return a bus id as the kernel writes it. NVML uses capitals and an eight-digit domain."""
    text = "".join(filter(str.isprintable, text.lower()))
    return re.sub(r"^0000(?=[0-9a-f]{4}:)", "", text) or None


def _count(link: Element) -> int:
    count = link.number("count")
    if count is None or count < 1:
        raise link.error(f"<{link.tag}> needs a count of at least 1")
    return count


def _pcie_generation(pci: Element) -> int | None:
    speed = re.match(r"\d+(?:\.\d+)?", pci.get("link_speed"))
    return hardware.PCIE_BY_GIGATRANSFERS.get(float(speed[0])) if speed else None


def _cores(cpu: Element) -> tuple[int, ...]:
    digits = cpu.get("affinity").replace(",", "")
    if not re.fullmatch(r"[0-9a-fA-F]{0,4096}", digits):
        raise cpu.error("the affinity is not a mask like 0000ffff,ff000000")
    mask = int(digits or "0", 16)
    return tuple(core for core in range(mask.bit_length()) if mask >> core & 1)
