"""What holds for every reader of users' files, however large, deep or greedy a file is."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import pytest

from ringway.files import FileError
from ringway.health.overrides import Override, read_overrides, write_override
from ringway.simulate import run_flows
from ringway.simulate.collective import predict, read_log
from ringway.simulate.queue import read_workload
from ringway.simulate.serving import read_model, read_trace
from ringway.topology import load
from ringway.units import MiB, format_size
from tests.support.cli import call

XML = """<system><cpu numaid="0"><pci busid="1" class="0x030200"><gpu dev="0" sm="80">
<nvlink target="2" count="VALUE" tclass="0x068000"/></gpu></pci></cpu></system>"""
CASE = '{"workers": [{"cpus": 1}], "jobs": [{"variants": [{"cpus": 1}], "count": VALUE}]}'
BENCH = '{"ranks": VALUE, "results": [{"operation": "allreduce", "bytes": 8, "seconds": 1}]}'
LOG = "# all_reduce_perf -b 1\nVALUE 2 float sum 1.0 0.01 0.01 0"


def read_override(path):
    """Read a file as an override. One that cannot be read fails its device, so raise then."""
    environ = {"RINGWAY_STATE_DIR": "state"}
    write_override(environ, "gpu", Override(None))
    (stored,) = Path("state").rglob("gpu.json")
    stored.unlink()
    stored.symlink_to(Path(path).absolute())
    if (override := read_overrides(environ)["gpu"]).state == "failed":
        raise FileError(path, override.reason)


def read_host(path):
    Path("cluster.toml").write_text(f'nodes = 2\nhost = "{path}"')
    load("cluster.toml")


def compare_with(path):
    log = read_log(path)
    predict(log.operation, "dgx-v100", log.seconds, ranks=log.ranks, algorithms=["ring"])


def read_flows(path):
    run_flows(path, load("dgx-v100"))


class Reader(NamedTuple):
    read: object
    limit: int
    sample: str  # a valid file, with 1 or 2 for VALUE


READERS = {
    "NCCL XML": Reader(load, 2 * MiB, XML),
    "nvidia-smi": Reader(load, 2 * MiB, "GPU0 CPU Affinity\nGPU0 X 0-VALUE\n"),
    "cluster": Reader(load, 2 * MiB, "nodes = VALUE"),
    "a cluster's host": Reader(read_host, 2 * MiB, XML),
    "flows JSON": Reader(run_flows, 256 * MiB, '{"links": {"a": {"limit": VALUE}}, "flows": []}'),
    "flows CSV": Reader(read_flows, 256 * MiB, "from,to,size,priority\n0,1,8,VALUE"),
    "serving trace": Reader(read_trace, 256 * MiB, "time,input_tokens,output_tokens\n0,VALUE,1"),
    "model": Reader(read_model, 16 * MiB, '{"n_layer": VALUE, "n_head": 1, "n_embd": 8}'),
    "nccl-tests": Reader(compare_with, 64 * MiB, LOG),
    "bench JSON": Reader(compare_with, 64 * MiB, BENCH),
    "queue case": Reader(read_workload, 256 * MiB, CASE),
    "SWF": Reader(read_workload, 256 * MiB, "1 0 -1 5 VALUE" + " -1" * 13),
    "health override": Reader(read_override, MiB, '{"state": null, "format": VALUE}'),
}
WRONG_VALUES = {
    "a trillion": "1000000000000",
    "beyond a float": "9" * 400,
    "endless": "9" * 5000,
    "code": "__import__('os').mkdir('ran')",
    # One of these depths passes the parser, and leaves no room for what comes after it.
    **{f"{depth} deep": "[" * depth + "]" * depth for depth in (*range(880, 1000, 4), 100_000)},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=READERS)
def reader(request):
    return READERS[request.param]


def saved(text, encoding="utf-8"):
    Path("in").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return "in"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_large_file_is_refused_unread(reader):
    os.truncate(saved(reader.sample), reader.limit + 1)
    before = bytes_read()
    with pytest.raises(FileError, match=f"larger than the limit of {format_size(reader.limit)}"):
        reader.read("in")
    assert bytes_read() - before < reader.limit


@pytest.mark.parametrize("name", ["cluster", "a cluster's host", "model", "nccl-tests", "SWF"])
def test_a_stream_without_end_is_refused(name):
    with pytest.raises(FileError, match=f"limit of {format_size(READERS[name].limit)}"):
        READERS[name].read("/dev/zero")


def test_nothing_is_unpacked(reader):
    with pytest.raises(FileError, match="unpack it"):
        reader.read(saved(gzip.compress(reader.sample.replace("VALUE", "1").encode())))


def test_a_value_that_is_absurd_deep_or_code_gets_a_short_error(reader):
    reader.read(saved(reader.sample.replace("VALUE", "2" if reader.sample is BENCH else "1")))
    for name, value in WRONG_VALUES.items():
        with pytest.raises(ValueError, match=r"\A.{10,700}\Z") as caught:
            reader.read(saved(reader.sample.replace("VALUE", value)))
        assert "sys." not in str(caught.value), name
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (run_flows, '{"flows": [{"size": 1, "path": [], "start": 1e308}]}', "too large for a time"),
        (run_flows, '{"flows": [], "links": {"a": {"bandwidth": 1e-300}}}', "too small for a band"),
        (run_flows, '{"flows": [], "retry_delay": 1e-320}', "more than 0"),
        (read_flows, "from,to,size,start\n0,1,8,1e308", "too large"),
        (load, "nodes = 2\nnetwork.latency = 1e308", "latency must be from 0"),
        (load, "nodes = 2\nnetwork.oversubscription = 1e308", "must be from 1"),
        (read_log, BENCH.replace("VALUE", "2").replace("1}", "1e-320}"), "seconds"),
    ],
)
def test_a_number_that_would_overflow_later_is_refused(read, text, message):
    with pytest.raises(FileError, match=message):
        read(saved(text))


def test_a_small_host_cannot_ask_for_millions_of_links():
    sockets = "".join(f'<cpu numaid="{number}"/>' for number in range(64))
    with pytest.raises(ValueError, match="nodes must be from 1 to 24"):
        load(saved(f"<system>{sockets}</system>"), nodes=3000)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-7", "cp037"]
)
@pytest.mark.parametrize("entity", ['"1"', 'SYSTEM "one"'])
@pytest.mark.parametrize("doctype", ["<!DOCTYPE", "<!DOC<!-- -->TYPE", "<!--> <!DOCTYPE", "+ADw-!"])
def test_no_xml_entity_is_expanded(encoding, entity, doctype):
    Path("one").write_text("1")
    head = f'<?xml version="1.0" encoding="{encoding}"?>{doctype} system [<!ENTITY a {entity}>]>'
    with pytest.raises(FileError):
        load(saved(head + XML.replace("VALUE", "&a;"), encoding))


@pytest.mark.parametrize(
    "command",
    [
        "topo",
        "simulate flows",
        "simulate serving",
        "simulate queue",
        "simulate collective --compare",
        "simulate collective allreduce --topology",
    ],
)
def test_a_command_refuses_in_one_line(capsys, command):
    os.truncate(saved(""), 1 << 40)
    code, out, err = call(capsys, *command.split(), "in")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "ringway: in: the file is larger than the limit of" in err
