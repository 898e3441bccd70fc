import json
import random
import re
from itertools import permutations

import pytest

from ringway.files import FileError
from ringway.topology import LinkKind, load
from tests import DATA

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real specimens are not here")

TABLE = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tSYS\tPXB\t0-3,8-11\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tNODE\t0-3,8-11\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\t4-7\t1\t\tN/A
NIC0\tPXB\tNODE\tSYS\t X \t\t\t

NIC Legend:

  NIC0: mlx5_3
"""

XML = """\
<system version="1">
  <cpu numaid="0" affinity="00000001,00000003">
    <pci busid="0000:20:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
      <gpu dev="1" sm="80">
        <nvlink target="00000000:0A:00.0" count="4" tclass="0x030200"/>
      </gpu>
    </pci>
    <pci busid="0000:0a:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="8">
      <gpu dev="0" sm="80">
        <nvlink target="0000:20:00.0" count="4" tclass="0x030200"/>
      </gpu>
    </pci>
    <pci busid="0000:30:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16">
      <nic>
        <net name="ib0" dev="0" speed="200000" gdr="1"/>
        <net name="ib1" dev="1" speed="200000" gdr="1"/>
      </nic>
    </pci>
  </cpu>
</system>
"""

TOML = """\
host = "dgx-a100"
nodes = 4

[network]
shape = "fat-tree"
bandwidth = "100Gb/s"
latency = "2us"
hosts_per_switch = 2
oversubscription = "2:1"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "file").write_text(text)
        return load(tmp_path / "file", **options)

    return read


def table(size, label, numa=lambda gpu: 0):
    rows = [" ".join(f"GPU{gpu}" for gpu in range(size)) + " CPU Affinity NUMA Affinity"]
    for a in range(size):
        labels = ("X" if a == b else label(a, b) for b in range(size))
        rows.append(f"GPU{a} {' '.join(labels)} 0-7 {numa(a)}")
    return "\n".join(rows) + "\n"


@needs_data
def test_real_tables_give_back_every_label():
    folder = DATA / "nvidia-smi-topo"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        host = load(folder / name)
        nvlinks = [list(each) for each in host.nvlinks()]
        assert {"gpus": len(host.gpus), "nics": len(host.nics), "nvlinks": nvlinks} == expected
        devices = host.gpus + host.nics
        text = (folder / name).read_text().replace("SOC", "SYS").partition("Legend")[0]
        printed = re.findall(r"\b(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS)\b", text)
        assert [host.label(a, b) for a in devices for b in devices] == printed, name
        assert not host.warnings


@needs_data
def test_the_v100_preset_is_wired_like_a_real_one():
    real, preset = load(DATA / "nvidia-smi-topo/dgx1-v100-spaces-indented.txt"), load("dgx-v100")
    assert set(real.links) == set(preset.links)
    assert [gpu.cpus for gpu in real.gpus] == [gpu.cpus for gpu in preset.gpus]


@needs_data
@pytest.mark.parametrize(
    ("name", "gpus", "nics", "pairs", "label", "warnings"),
    [
        ("aws-p4d", 8, 4, 0, "PIX", 0),
        ("azure-ndv4", 8, 8, 0, "PIX", 0),
        ("azure-ndv5", 8, 8, 0, "NODE", 0),
        ("azure-nc48v4-bridged", 2, 1, 1, "NV12", 0),
        ("azure-ncv4-self-nvlink", 4, 1, 0, "SYS", 1),
        ("dump-h800-nvswitch", 8, 8, 28, "NV8", 0),
    ],
)
def test_real_nccl_files(name, gpus, nics, pairs, label, warnings):
    host = load(DATA / f"nccl-topo/{name}.xml")
    assert (len(host.gpus), len(host.nics), len(host.nvlinks())) == (gpus, nics, pairs)
    assert (host.label("gpu0", "gpu1"), len(host.warnings)) == (label, warnings)
    assert load(DATA / f"nccl-topo/{name}.xml", nodes=2).bandwidths().min() > 0


def test_a_table_gives_affinities_and_nic_names(read):
    host = read(TABLE)
    assert [(gpu.numa, gpu.cpus[-1]) for gpu in host.gpus] == [(0, 11), (0, 11), (1, 7)]
    assert (host.nics[0].model, host.nics[0].numa) == ("mlx5_3", 0)
    assert "ampere" in host.assumptions[0]
    told = read(TABLE, generation="H100", pcie=3)
    assert told.route("gpu0", "gpu1").bandwidth == 12 * 20.6e9
    assert told.route("gpu0", "nic0").bandwidth == 12e9
    assert not re.search("hopper|generation", " ".join(told.assumptions))


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text.expandtabs(),
        lambda text: f"GPU0 is slow:\n```\nme@box:~$ nvidia-smi topo -m\n{text}me@box:~$\n```\n",
        lambda text: text.replace("\tGPU0", "\t\x1b[4mGPU0").replace("ID\n", "ID\x1b[0m\n"),
        lambda text: text.replace("\tGPU0", "\t[4mGPU0").replace("ID\n", "ID^[[0m\n"),
        lambda text: text.replace("\t", "", 7),
        lambda text: "GPU Topology:" + text,
        lambda text: "".join(f"3: {line}\n" for line in text.splitlines()),
        lambda text: "".join(f"Dec 1 10:00:0{n} {x}\n" for n, x in enumerate(text.splitlines())),
        lambda text: "<system prompt>\n" + text,
        lambda text: text.replace("\n", "\n\n"),
        lambda text: "> " + text.replace("\n", "\n> "),
        lambda text: text.replace("\t", " | ").replace("ID\n", "ID\n|---|:-:|\n"),
        lambda text: text.replace("\t", "\N{NO-BREAK SPACE} "),
        lambda text: text.partition("\nNIC Legend")[0].replace("NIC0", "mlx5_3"),
        lambda text: "GPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n\n" + text,
        lambda text: text.replace("\t0\t", "\t0,2-9\t"),
    ],
)
def test_a_table_reads_the_same_however_it_is_pasted(read, paste):
    clean, pasted = read(TABLE), read(paste(TABLE))
    assert (pasted.devices, pasted.links) == (clean.devices, clean.links)


def test_an_empty_cpu_cell_does_not_shift_the_numa_column(read):
    gpu = read(TABLE.replace("4-7", "").expandtabs()).gpus[2]
    assert (gpu.numa, gpu.cpus) == (1, ())


@pytest.mark.parametrize(
    ("size", "links", "generation", "switched"),
    [
        (4, 2, "volta", False),
        (4, 4, "ampere", False),
        (4, 6, "hopper", False),
        (2, 4, "ampere-rtx", False),
        (4, 12, "ampere", True),
        (4, 18, "hopper", True),
        (8, 8, "hopper", True),
        (16, 6, "volta", True),
    ],
)
def test_a_mesh_is_told_from_a_switch(read, size, links, generation, switched):
    host = read(table(size, lambda a, b: f"NV{links}"))
    assert host.gpus[0].generation == generation
    assert len(host.route("gpu0", "gpu1").links) == 1 + switched
    assert {count for _, _, count in host.nvlinks()} == {links}


def test_options_settle_what_a_table_leaves_open(read):
    text = table(4, lambda a, b: "NV6")
    switched = read(text, nvswitch=True)  # half of a DGX-2, not a board of four H100s
    assert (len(switched.route("gpu0", "gpu1").links), switched.gpus[0].generation) == (2, "volta")
    assert len(read(text, generation="volta").route("gpu0", "gpu1").links) == 2


def test_one_gpu_with_links_down_slows_only_its_own_pairs(read):
    host = read(table(8, lambda a, b: "NV10" if 3 in (a, b) else "NV12"))
    assert [host.route("gpu0", gpu).bandwidth for gpu in ("gpu3", "gpu4")] == [200e9, 240e9]


def test_the_numa_column_shows_the_sockets_when_labels_do_not(read):
    for label in ("SYS", "PHB"):
        host = read(table(4, lambda a, b, label=label: label, numa=lambda gpu: gpu // 2))
        assert host.label("gpu0", "gpu1") != "SYS"
        assert host.label("gpu1", "gpu2") == "SYS"
        assert any("affinities" in sentence for sentence in host.assumptions)


def test_labels_that_fit_no_tree_are_reported(read):
    assert (
        "No PCI tree" in read(table(3, lambda a, b: "PIX" if 1 in (a, b) else "NODE")).warnings[0]
    )


def test_any_pci_tree_is_found_from_its_labels(read):
    rng = random.Random(1)
    for _ in range(40):
        places = [[rng.randrange(2) for _ in range(4)] for _ in range(8)]

        def label(a, b, places=places):
            same = [x == y for x, y in zip(places[a], places[b], strict=True)]
            return ("SYS", "NODE", "PHB", "PXB", "PIX")[[*same, False].index(False)]

        host = read(table(8, label, numa=lambda gpu, places=places: places[gpu][0]))
        for a, b in permutations(range(8), 2):
            assert host.label(f"gpu{a}", f"gpu{b}") == label(a, b)


def test_xml_gives_order_speeds_and_cores(read):
    host = read(f"$ cat topo.xml\n<!-- a -- b -->\n{XML}$\n")
    assert [gpu.bus_id for gpu in host.gpus] == ["0000:0a:00.0", "0000:20:00.0"]
    assert (host.nvlinks(), host.gpus[0].cpus, host.assumptions) == ([(0, 1, 4)], (0, 1, 32), ())
    assert host.bandwidths(["cpu0", "gpu0", "gpu1"])[0, 1:].tolist() == [12e9, 24e9]
    assert [(nic.model, nic.rate) for nic in host.nics] == [("ib0", 25e9), ("ib1", 25e9)]
    assert set(host.route("cpu0", "nic0").links) & set(host.route("cpu0", "nic1").links)


def test_a_pcie_width_that_cannot_be_is_unknown(read):
    host = read(XML.replace('link_width="8"', 'link_width="255"'))
    assert host.route("cpu0", "gpu0").bandwidth == 24e9
    assert "16 lanes" in host.assumptions[0]


def test_what_is_hard_to_believe_in_xml_gets_a_warning(read):
    assert "12 at most" in read(XML.replace('count="4"', 'count="40"')).warnings[0]
    switch = '<pci busid="1" link_speed="2.5 GT/s PCIe" link_width="1">'
    virtual = XML.replace('03">', f'03">{switch}').replace("</cpu>", "</pci></cpu>")
    assert "one lane" in read(virtual).warnings[0]


def test_the_sm_of_an_amd_gpu_names_no_generation(read):
    assert "taken to be" in read(XML.replace('sm="80"', 'sm="304" gcn="gfx942"')).assumptions[0]


def test_xml_of_a_grace_board(read):
    links = (
        '<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/><c2c bw="40000" count="5"/>'
    )
    host = read(re.sub("<nvlink.*", links, XML).replace('sm="80"', 'sm="100"'))
    assert host.route("gpu0", "gpu1").bandwidth == 18 * 40.1e9
    assert host.route("gpu0", "cpu0").bandwidth == 200e9


def test_a_file_of_hints_gets_nvlinks_only_on_request(read):
    hints = re.sub(r"<gpu.*?</gpu>", "", XML, flags=re.DOTALL)
    assert "no NVLinks" in read(hints).assumptions[-1]
    assert read(hints, nvswitch=True, generation="hopper").nvlinks() == [(0, 1, 18)]


@pytest.mark.parametrize(("gdr", "through_cpu"), [("1", False), ("0", True)])
def test_traffic_stops_in_memory_without_gpudirect(read, gdr, through_cpu):
    text = XML.replace('gdr="1"', f'gdr="{gdr}"').replace('03">', '03"><pci busid="1">')
    pod = read(text.replace("</cpu>", "</pci></cpu>"), nodes=2)
    stops = {link.target for link in pod.route("host0/gpu0", "host1/gpu0").links}
    assert ({"host0/cpu0", "host1/cpu0"} <= stops) == through_cpu


def test_a_cluster_file(read):
    pod = read(TOML)
    assert (len(pod.hosts), len(pod.gpus)) == (4, 32)
    outside = [
        link
        for link in pod.route("host0/gpu0", "host3/gpu0").links
        if link.kind is LinkKind.INFINIBAND
    ]
    assert [(link.bandwidth, link.latency) for link in outside] == [(12.5e9, 2e-6)] * 4
    assert sum(device.name.startswith("spine") for device in pod.devices) == 8
    assert len(read(TOML, nodes=6).hosts) == 6


def test_a_cluster_of_plain_hosts_says_what_it_assumed(read):
    pod = read("nodes = 3")
    assert [link.name for link in pod.route("host0", "host2").links] == [
        "host0->switch0",
        "switch0->host2",
    ]
    assert re.search("one switch.*ethernet.*100 Gb/s", " ".join(pod.assumptions))


def test_a_clusters_host_is_found_beside_its_file(read, tmp_path):
    (tmp_path / "box.txt").write_text(table(4, lambda a, b: "NV4", numa=lambda gpu: gpu // 2))
    pod = read('host = "box.txt"\nnodes = 2\nnics = 2')
    assert "host0/nic1" in [link.target for link in pod.route("host0/gpu3", "host1/gpu0").links]


PAIR = "GPU0 GPU1 CPU Affinity NUMA Affinity GPU NUMA ID\nGPU0 X SYS 0-23 0 N/A\nGPU1 SYS X "


def test_the_last_row_may_have_empty_affinities(read):
    assert [gpu.numa for gpu in read(PAIR + "1 N/A\n").gpus] == [0, 1]
    assert read(PAIR + "N/A\n").gpus[1].cpus == ()


def without(text, line):
    lines = text.splitlines(keepends=True)
    return "".join(lines[: line - 1] + lines[line:])


BROKEN = [
    (TABLE.replace("GPU1\tNV12", "GPU1\tNV4"), 3, "line 2 has NV12"),
    (TABLE.replace("GPU1\tNV12", "GPU1\tFAST"), 3, "'FAST' is not one of"),
    (TABLE.replace("\nGPU1", "\nGPU0"), 3, "second row for GPU0"),
    (TABLE.replace("\tGPU2\t", "\t").replace("\tNIC0", ""), 4, "no column"),
    (TABLE.replace("NODE", "NV2"), 5, "only GPUs"),
    (TABLE.replace("SYS\t X \tSYS", " X \tSYS\tSYS"), 4, "own column"),
    (TABLE.replace("SYS\tSYS\t X", "SYS\t X"), 4, "4 labels, not 3"),
    (TABLE.replace("4-7", "7-4"), 4, "affinity"),
    (without(TABLE, 3), 3, "row for GPU1 is missing"),
    (without(TABLE, 1), 1, "header"),
    (TABLE.partition("\nNIC0")[0], 4, "cut off before the row for NIC0"),
    (table(2, lambda a, b: "PIX")[:-3], 3, "GPU1 is cut off"),
    (PAIR + "24\n", 3, "row for GPU1 is cut off"),
    (XML.replace('sm="80"', 'sm="89"'), 10, "ada GPUs have none"),
    (XML.replace("  </cpu>", '<gpu dev="2"/></cpu>'), 19, "belongs inside"),
    (XML[: XML.index("<nic>") + 3], 14, "cut off"),
    (XML.partition("  </cpu>")[0], 18, "cut off"),
    (without(XML, 6), 6, "mismatched tag"),
    (XML.replace('count="4"', 'count="2"', 1), 10, "line 5 has 2"),
    (XML.replace('count="4"', 'count="many"'), 10, "whole number"),
    (XML.replace('dev="1" sm', 'dev="0" sm'), 9, "also on line 4"),
    (XML.replace("0000:30", "0000:20"), 13, "also on line 3"),
    ('<!DOCTYPE system [<!ENTITY a "b">]>\n' + XML, 1, "DOCTYPE"),
    (XML.replace("ib0", "&a;"), 15, "undefined entity"),
    ("<system>" + "<a>" * 5000, 1, "nested"),
    (TOML.replace("nodes = 4", "nodes = 0"), 2, "nodes must be"),
    (TOML.replace("nodes = 4", "nodes = 10_000_000"), 2, "nodes must be"),
    (TOML.replace("nodes = 4", 'nodes = "four"'), 2, "expected int"),
    (TOML.replace("dgx-a100", "dgx-z9"), 1, "presets are"),
    (TOML.replace("dgx-a100", "file"), 1, "one machine"),
    (TOML.replace("bandwidth", "bandwith"), 6, "did you mean bandwidth"),
    (TOML.replace('"100Gb/s"', '"100G"'), 6, "not a rate"),
    (TOML.replace('"100Gb/s"', "100"), 6, "give a unit"),
    (TOML.replace('"100Gb/s"', "100Gb/s"), 6, "not valid TOML"),
    (TOML.replace("fat-tree", "torus"), 5, "shape must be"),
    (TOML.replace('"2:1"', "nan"), 9, "oversubscription must be"),
    (TOML + "pcie = 4", 10, "belongs above"),
]


@pytest.mark.parametrize(("text", "line", "cause"), BROKEN, ids=[cause for _, _, cause in BROKEN])
def test_a_broken_file_gets_an_error_with_its_line(read, text, line, cause):
    with pytest.raises(FileError, match=cause) as caught:
        read(text)
    assert caught.value.line == line


@pytest.mark.parametrize("text", [TABLE, XML, TOML], ids=["table", "xml", "toml"])
def test_damage_gives_a_topology_or_a_file_error(read, text):
    rng = random.Random(2)
    refused = 0
    for _ in range(200):
        at = rng.randrange(len(text))
        patch = rng.choice(["", "0", "9", "-", " ", "\n", '"', "X", "\x1b"])
        try:
            assert (
                read(text[:at] + patch + text[at + rng.choice([0, 1, 5, 999]) :]).bandwidths().all()
            )
        except FileError:
            refused += 1
    assert 50 < refused < 200


@pytest.mark.parametrize(
    "text",
    [
        "GPU0 GPU1\nGPU0 X NV2 the fast GPU, 0\nGPU1 NV2 X <- slow",
        "GPU0 GPU1 NIC0 CPU Affinity NUMA Affinity\nGPU0 X NV2 PIX 0-3 0 first socket\n"
        "GPU1 NV2 X SYS 4-7 1 # second\nNIC0 PIX SYS X storage, 100G\n",
    ],
)
def test_remarks_after_rows_are_skipped(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert load(tmp_path / "a").nvlinks() == [(0, 1, 2)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"#".' + "a." * 15_000 + "a = 1", "at most 5,000 characters"),
        ("[network]\nlatency = 2", 'line 3: 2 seconds is too long to be meant; give a unit: "2us"'),
        ("pcie =\xa04", "line 2: .*no-break space"),
    ],
    ids=range(3),
)
def test_a_cluster_file_that_cannot_be_meant(tmp_path, line, message):
    (tmp_path / "a.toml").write_text(f"nodes = 2\n{line}\n" + "# A long comment.\n" * 1000)
    with pytest.raises(FileError, match=message):
        load(tmp_path / "a.toml")
