"""Discovery, on a made-up sysfs and the stand-in driver."""

import os

import pytest

from ringway.topology import DeviceKind, LinkKind, best_ring, discover
from tests.support.fake_nvml import CUBE_MESH, DRIVER, HANG, LOST, MISMATCH, Standin

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
SWITCH = "pci0000:17/0000:17:00.0/0000:18:00.0"  # a host bridge, a root port and an upstream port


class Machine:
    """Two NUMA nodes of four CPUs, and one of memory alone."""

    def __init__(self, root):
        self.root = root
        for node, cpus in enumerate(["0-3", "4-7", ""]):
            meminfo = f"Node {node} MemTotal:   1024 kB"
            self.write(f"devices/system/node/node{node}", cpulist=cpus, meminfo=meminfo)
        self.write("class/net/lo", type=772, operstate="unknown")

    def write(self, folder, **files):
        path = self.root / "sys" / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (path / name).write_text(f"{value}\n")
        return path

    def pci(self, path, numa, **files):
        device = self.write(f"devices/{path}", numa_node=numa, **files)
        (self.write("bus/pci/devices") / device.name).symlink_to(device)
        return device

    def interface(self, name, device=None, speed=-1, state="up"):
        folder = self.write(f"class/net/{name}", type=1, speed=speed, operstate=state)
        if device:
            (folder / "device").symlink_to(device)

    def adapter(self, name, device, layer="InfiniBand", state="4: ACTIVE", port=1):
        folder = f"class/infiniband/{name}"
        self.write(f"{folder}/ports/{port}", link_layer=layer, state=state, rate="200 Gb/sec (4X)")
        if port == 1:
            (self.write(folder) / "device").symlink_to(device)

    def discover(self, environ=NO_GPUS):
        return discover(root=self.root, environ=environ)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def cpus_of(topology):
    return [device for device in topology.devices if device.kind is DeviceKind.CPU]


def test_this_machine_is_found_quietly(capfd):
    topology = discover()
    assert {cpu for node in cpus_of(topology) for cpu in node.cpus} >= os.sched_getaffinity(0)
    assert (topology.warnings, capfd.readouterr().err) == ((), "")


def test_a_hidden_sysfs_gives_one_node(tmp_path):
    [node] = discover(root=tmp_path, environ=NO_GPUS).devices
    assert (node.name, set(node.cpus)) == ("cpu0", os.sched_getaffinity(0))


def test_nodes_without_devices_are_there_too(machine):
    machine.interface("eth0", machine.pci("pci0000:00/0000:00:03.0", 1), speed=25000)
    topology = machine.discover()
    nodes = [(node.numa, node.cpus, node.memory) for node in cpus_of(topology)]
    assert nodes == [(0, (0, 1, 2, 3), 2**20), (1, (4, 5, 6, 7), 2**20)]
    assert [link.target for link in topology.route("cpu0", "nic0").links] == ["cpu1", "nic0"]


def test_each_port_that_is_up_is_one_nic(machine):
    link = {"current_link_speed": "8.0 GT/s PCIe", "current_link_width": 8}
    first = machine.pci(f"{SWITCH}/0000:19:08.0/0000:20:00.0", 0, **link)
    machine.adapter("mlx5_2", first)
    machine.interface("ib0", first)
    machine.adapter("mlx5_10", machine.pci("pci0000:80/0000:80:01.0/0000:81:00.0", 1), "Ethernet")
    machine.adapter("mlx5_10", None, state="1: DOWN", port=2)
    machine.pci("pci0000:00/0000:00:03.0", 0)
    machine.interface("eth0", machine.write("devices/pci0000:00/0000:00:03.0/virtio0"))
    machine.interface("docker0")
    topology = machine.discover()
    assert [(n.model, n.network, n.rate, n.numa, n.gpu_direct) for n in topology.nics] == [
        ("mlx5_2", LinkKind.INFINIBAND, 25e9, 0, True),
        ("mlx5_10:1", LinkKind.ETHERNET, 25e9, 1, True),
        ("eth0", LinkKind.ETHERNET, None, 0, False),
    ]
    assert topology.assumptions == ("NICs that are down are left out: mlx5_10:2.",)
    assert topology.route("cpu0", "nic0").bandwidth == 6e9


def test_a_container_shows_its_virtual_interface(machine):
    machine.interface("eth0", speed=10000)
    machine.interface("tunl0", state="down")
    assert [(nic.model, nic.rate) for nic in machine.discover().nics] == [("eth0", 1.25e9)]


@pytest.mark.parametrize(
    ("path", "numa", "label"),
    [
        (f"{SWITCH}/0000:19:08.0/0000:20:00.0", 0, "PIX"),
        (f"{SWITCH}/0000:19:08.0/0000:20:00.0/0000:21:00.0/0000:22:00.0", 0, "PXB"),
        ("pci0000:17/0000:17:01.0/0000:30:00.0", 0, "PHB"),
        ("pci0000:40/0000:40:01.0/0000:41:00.0", 0, "NODE"),
        ("pci0000:80/0000:80:01.0/0000:81:00.0", 1, "SYS"),
    ],
)
def test_the_pci_tree_places_a_nic_beside_a_gpu(machine, tmp_path, path, numa, label):
    machine.pci(f"{SWITCH}/0000:19:00.0/0000:1a:00.0", 0)
    machine.adapter("mlx5_0", machine.pci(path, numa))
    topology = machine.discover(Standin(tmp_path, 1).env)
    assert (topology.label("gpu0", "nic0"), topology.warnings) == (label, ())


def test_a_cube_mesh_is_found_with_nothing_assumed(machine, tmp_path):
    gpus = Standin(tmp_path, 8, "cube-mesh")
    topology = machine.discover(gpus.env)
    assert [gpu.uuid for gpu in topology.gpus] == gpus.uuids
    assert topology.nvlinks() == sorted((*pair, count) for pair, count in CUBE_MESH.items())
    assert best_ring(topology.bandwidths()).bandwidth == 40e9
    assert (topology.assumptions, topology.warnings) == ((), ())


def test_links_to_a_switch_are_shared_and_count_only_when_up(machine, tmp_path):
    gpus = Standin(tmp_path, 3, "switch", capability=(8, 0))
    gpus.set(2, link_up=[0, 0] + [1] * 10)
    topology = machine.discover(gpus.env)
    assert topology.nvlinks() == [(0, 1, 12), (0, 2, 10), (1, 2, 10)]
    assert topology.route("gpu0", "gpu1").links[0].target == "nvswitch0"


def test_only_visible_gpus_are_there_in_cudas_order(machine, tmp_path):
    gpus = Standin(tmp_path, 8, "cube-mesh")
    topology = machine.discover(gpus.env | {"CUDA_VISIBLE_DEVICES": "3,0,5"})
    assert [gpu.uuid for gpu in topology.gpus] == [gpus.uuids[index] for index in (3, 0, 5)]
    assert (topology.nvlinks(), topology.label("gpu1", "gpu2")) == ([(0, 1, 2)], "SYS")


def test_a_gpu_in_a_narrow_slot_is_slower(machine, tmp_path):
    gpus = Standin(tmp_path, 2)
    gpus.set(1, pcie_width=4)
    assert machine.discover(gpus.env).route("gpu0", "gpu1").bandwidth == 3e9


def test_failing_gpus_keep_their_indices_and_hide_no_other(machine, tmp_path):
    gpus = Standin(tmp_path, 4, {(0, 1): 2, (0, 3): 1})
    gpus.fault(1, HANG, "pcie_generation")
    gpus.fault(2, LOST)
    topology = machine.discover(gpus.env | {"RINGWAY_HEALTH_DEADLINE": "2"})
    assert "in 2 s" in topology.warnings[0]
    assert topology.nvlinks() == [(0, 1, 2), (0, 3, 1)]
    assert [warning.split()[0] for warning in topology.warnings] == ["gpu1", "gpu2"]


def test_a_broken_driver_is_a_warning(machine, tmp_path):
    gpus = Standin(tmp_path, 1)
    gpus.fault(DRIVER, MISMATCH)
    [warning] = machine.discover(gpus.env).warnings
    assert "mismatch" in warning
