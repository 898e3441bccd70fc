"""Which of a file's network interfaces carry traffic."""

import pytest

from ringway.simulate import serving
from ringway.simulate.collective import flows, predict
from ringway.topology import load
from ringway.units import GiB
from tests import DATA

OCI = DATA / "nccl-topo/oci-h100.xml"
LINK = 'link_speed="32 GT/s" link_width="16"'


def net(name, megabits=10_000, gdr=0):
    return f'<net name="{name}" speed="{megabits}" gdr="{gdr}"/>'


def nics(gpu, count=1, ports=1):
    """Return the XML of one GPU's NICs, which have 160 Gb/s in all."""
    rate = 160_000 // count // ports
    nets = ("".join(net(f"ib{gpu}{n}{p}", rate, 1) for p in range(ports)) for n in range(count))
    return "".join(f'<pci class="0x020700" {LINK}><nic>{each}</nic></pci>' for each in nets)


@pytest.fixture
def host(tmp_path):
    def save(beside_gpu, on_cpu="", nodes=2):
        nvlink = '<nvlink target="ff" count="18" tclass="0x068000"/>'
        switches = "".join(
            f'<pci class="0x060400" {LINK}><pci class="0x030200" {LINK}>'
            f'<gpu dev="{gpu}" sm="90">{nvlink}</gpu></pci>{beside_gpu(gpu)}</pci>'
            for gpu in range(2)
        )
        nic = f"<nic>{on_cpu}</nic>" * bool(on_cpu)
        (tmp_path / "a.xml").write_text(f'<system><cpu numaid="0">{switches}{nic}</cpu></system>')
        return load(tmp_path / "a.xml", nodes=nodes)

    return save


def seconds(topology, operation="allreduce", **options):
    return predict(operation, topology, [8 * GiB], **options).results[0].seconds


@pytest.mark.parametrize(("count", "ports"), [(1, 2), (4, 1), (2, 2)])
def test_a_gpu_uses_all_of_its_ports(host, count, ports):
    one, several = host(nics), host(lambda gpu: nics(gpu, count, ports))
    for operation in ("allreduce", "alltoall", "broadcast"):
        assert seconds(several, operation) == pytest.approx(seconds(one, operation), rel=1e-3)
    trace = serving.Trace([0], 10_000, 2)
    times = [serving.simulate(trace, topology=each).times()["transfer"] for each in (one, several)]
    assert times[1] == pytest.approx(times[0], rel=1e-3)


def test_joined_flows_use_all_ports_too(host, monkeypatch):
    topology = host(lambda gpu: nics(gpu, 2), nodes=3)
    apart = seconds(topology, "alltoall")
    monkeypatch.setattr(flows, "MAX_PAIRS", 0)
    assert seconds(topology, "alltoall") == pytest.approx(apart)


def test_a_dead_port_leaves_the_other(host):
    topology, ring = host(lambda gpu: nics(gpu, 2)), {"algorithms": "ring"}
    slower = seconds(topology, dead="host1/nic1", **ring) / seconds(topology, **ring)
    assert slower == pytest.approx(2, rel=0.03)


def test_a_slower_or_farther_port_is_not_used(host):
    topology = host(nics, net("eth0") + net("ib9", 160_000, 1))
    assert topology.routes("host0/gpu0", "host1/gpu0") == [
        topology.route("host0/gpu0", "host1/gpu0")
    ]


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ("docker0 eth0 eth0.12 veth7 cali1 flannel.1 eni0a1b tailscale0", "eth0"),
        ("ens5 enp3s0f1 bond0 virbr0", "ens5 enp3s0f1 bond0"),
        ("br0 tunl0", "br0"),
        ("ib0 ib1 ib0+ib1", "ib0 ib1"),
    ],
)
def test_virtual_interfaces_are_no_cables(host, names, kept):
    topology = host(lambda _: "", "".join(map(net, names.split())), nodes=1)
    assert [nic.model for nic in topology.nics] == kept.split()
    assert any("virtual" in each for each in topology.assumptions)


@pytest.mark.skipif(not OCI.exists(), reason="the file is not here")
def test_a_real_host_with_two_ports_for_each_gpu():
    topology = load(OCI, nodes=2)
    pairs = [(f"host0/gpu{n}", f"host1/gpu{n}") for n in range(8)]
    used = {
        link.source for pair in pairs for route in topology.routes(*pair) for link in route.links
    }
    assert used >= {nic.name for nic in topology.nics}
