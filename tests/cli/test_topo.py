"""`ringway topo`."""

import io
import json
import os
import subprocess
import sys

import pytest

from tests import DATA
from tests.support.cli import call
from tests.support.fake_nvml import CUBE_MESH, LOST, Standin
from tests.support.launcher import RINGWAY, TIMEOUT

FILES = sorted([*DATA.glob("nvidia-smi-topo/*.txt"), *DATA.glob("nccl-topo/*.xml")])
PAIR = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV4\t0-7\nGPU1\tNV4\t X \t0-7\n"


@pytest.fixture
def topo(capsys):
    return lambda *arguments: call(capsys, "topo", *arguments)


def run(*arguments, env=(), input=""):
    return subprocess.run(
        [*RINGWAY, "topo", *arguments],
        env=os.environ | dict(env),
        input=input,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=True,
    )


def test_this_machine_shows_its_cpus_and_no_complaint():
    done = run()
    assert "cpu0" in done.stdout
    assert done.stderr == ""


def test_a_lost_gpu_is_a_warning_beside_pure_json(tmp_path):
    gpus = Standin(tmp_path, 4, {(0, 3): 2})
    gpus.fault(1, LOST, "pcie_width")
    done = run("--json", env=gpus.env)
    found = json.loads(done.stdout)
    assert [gpu["uuid"] for gpu in found["gpus"]] == gpus.uuids
    assert found["nvlinks"] == [[0, 3, 2]]
    assert done.stderr == f"warning: {found['warnings'][0]}\n"


def test_standard_input_is_read_and_an_option_replaces_its_assumption(topo, monkeypatch):
    assert "taken to be ampere-rtx" in run("-", input=PAIR).stdout
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PAIR.encode())))
    with_options = topo("-", "--generation", "a100", "--pcie", "4")[1]
    assert "Slowest link: gpu0 to gpu1 (NV4, 80 GB/s)" in with_options
    assert "ampere-rtx" not in with_options
    assert "PCIe links are taken" not in with_options


def test_the_cube_mesh_is_shown_with_its_ring(topo):
    code, out, err = topo("dgx-v100")
    assert (code, err) == (0, "")
    assert "\ngpu0  X     NV1   NV1   NV2   NV2   SYS   SYS   SYS\n" in out
    assert "Best ring: gpu0 gpu3 gpu2 gpu1 gpu5 gpu6 gpu7 gpu4\n" in out
    assert "(NV2, 40 GB/s)" in out
    found = json.loads(topo("dgx-v100", "--json")[1])
    assert found["nvlinks"] == sorted([*pair, count] for pair, count in CUBE_MESH.items())
    assert (found["ring"], found["ring_bandwidth"]) == ([0, 3, 2, 1, 5, 6, 7, 4], 40e9)
    assert (len(found["nics"]), found["gpus"][7]["cpus"]) == (4, "20-39,60-79")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_sample_is_shown(topo, path):
    found = json.loads(topo(path, "--json")[1])
    assert sorted(found["ring"]) == list(range(len(found["gpus"])))
    code, out, _ = topo(path)
    assert code == 0
    assert f"Best ring: {' '.join(f'gpu{index}' for index in found['ring'])}\n" in out
    assert all(assumption in out for assumption in found["assumptions"])


def test_a_cluster_gets_a_summary(topo):
    code, out, _ = topo("dgx-h100", "--nodes", 40)
    assert code == 0
    assert "40 hosts, 320 GPUs, 320 NICs" in out
    assert "with 40 hops between hosts" in out
    assert len(out.splitlines()) < 80
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (PAIR, ["gpu1", "Best ring", "4 x nvlink"]),
        ('host = "dgx-a100"\nnodes = 2\n', ["nvswitch0", "leaf7", "host1"]),
        ("nodes = 30\n", ["switch0", "30 hosts"]),
    ],
    ids=["host", "cluster", "plain hosts"],
)
def test_a_plot_names_the_devices(topo, tmp_path, text, shown):
    pytest.importorskip("matplotlib")
    source = tmp_path / "costs $5^^ or $6"  # not a formula
    source.write_text(text)
    assert topo(source, "--plot", tmp_path / "plot.svg")[0] == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert [word for word in shown if word not in picture] == []


def test_a_plot_without_matplotlib_names_the_extra(topo, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, out, err = topo("dgx-v100", "--plot", "plot.png")
    assert (code, out) == (2, "")
    assert "ringway[plot]" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dgx-z100"], "the presets are dgx-v100"),
        (["dgx-v100", "--nodes", 0], "nodes must be"),
        (["dgx-v100", "--generation", "voodoo"], "not a GPU generation"),
        (["--generation", "hopper"], "for a file or a preset"),
        (["dgx-v100", "--plot", "plot.txt"], "plot"),
        (["dgx-v100", "--plot", "absent/plot.png"], "no folder"),
    ],
)
def test_wrong_use_gets_one_message(topo, arguments, message):
    code, out, err = topo(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
