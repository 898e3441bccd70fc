"""`ringway simulate flows`, its files and what it writes."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest

from ringway import topology
from ringway.cli import progress
from ringway.simulate import run_flows
from ringway.simulate.flows import from_json
from ringway.simulate.flows.scenario import FlowSpec, LinkSpec
from tests import ROOT
from tests.support.cli import call
from tests.support.launcher import RINGWAY, TIMEOUT

MANUAL = (ROOT / "docs/simulation.md").read_text()
LINKS = {"a": {"bandwidth": 10}}


@pytest.fixture
def flows(capsys, tmp_path, monkeypatch):
    """Runs the command on a file with this content, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments):
        Path("in").write_text(content if isinstance(content, str) else json.dumps(content))
        return call(capsys, "simulate", "flows", "in", *arguments)

    return run


def finishes(result):
    code, out, err = result
    assert (code, err) == (0, "")
    return [flow["finish"] for flow in json.loads(out)["flows"]]


def test_json_in_and_json_out_in_the_order_of_the_input():
    text = """{"links": {"a": {"bandwidth": 1e9, "latency": 0.5}}, "flows": [
        {"size": 3e9, "path": ["a"], "start": 0}, {"size": 1e9, "path": ["a"]}]}"""
    command = [*RINGWAY, "simulate", "flows", "-", "--json"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=TIMEOUT)
    assert finishes((done.returncode, done.stdout, "")) == [4.5, 2.5]


def test_a_dangling_input_is_not_blamed_on_the_output(capsys, tmp_path):
    (tmp_path / "in").symlink_to("gone")
    (tmp_path / "trace").touch()
    source, trace = str(tmp_path / "in"), str(tmp_path / "trace")
    code, _, err = call(capsys, "simulate", "flows", source, "--trace", trace)
    assert code == 2
    assert source in err
    assert trace not in err


def test_the_manuals_example_prints_what_it_says(flows):
    example, printed = re.search(
        r"```json\n(.*?)```.*?\$ ringway.*?\n(.*?)```", MANUAL, re.S
    ).groups()
    assert flows(example) == (0, printed, "")


def test_the_manual_has_every_key():
    keys = {
        key for kind in (from_json._Document, LinkSpec, FlowSpec) for key in kind.__struct_fields__
    }
    assert {key for key in keys if f"`{key}`" not in MANUAL} == set()


def test_options_beat_the_files_rule_for_memory(flows):
    flow = {"size": 10, "path": ["a"], "destination": "gpu", "memory": "1KiB", "hold": "250ms"}
    case = {"links": LINKS, "memories": {"gpu": 1024}, "flows": [flow, flow], "when_full": "fail"}
    assert finishes(flows(case, "--json")) == [1, None]
    assert "1 finished, 1 out of memory" in flows(case)[1]
    assert finishes(flows(case, "--json", "--when-full", "wait")) == [1, 2.25]
    assert finishes(flows(case, "--json", "--when-full=retry", "--retry-delay=5s")) == [1, 6]


def test_csv_and_json_find_the_same_routes(flows):
    hardware = ("--topology", "dgx-a100", "--nodes", "2", "--json")
    one = {"source": "host0/gpu0", "destination": "host1/gpu0", "size": 1.5e9, "start": 0.5}
    expected = finishes(flows({"flows": [one, one | {"after": 0}]}, *hardware))
    route = topology.load("dgx-a100", nodes=2).route("host0/gpu0", "host1/gpu0")
    took = route.latency + 1.5e9 / route.bandwidth
    assert expected == pytest.approx([0.5 + took, 0.5 + 2 * took])
    saved = (
        "\ufeffMy flows\r\nSrc;Dst;Size (GB);Start;After\r\n0;8;1,5;0,5;\r\n\r\n0;HOST1/gpu0;1,5;;0"
    )
    assert finishes(flows(saved, *hardware)) == expected


def test_a_file_can_change_a_link_of_the_topology():
    hardware = topology.load("dgx-a100")
    route = hardware.route("gpu0", "gpu1")
    links = {route.links[0].name: {"bandwidth": "8Gb/s", "fail": 0.5, "restore": 2.5}}
    flow = {"source": 0, "destination": "gpu1", "size": "1GB"}
    report = run_flows({"links": links, "flows": [flow]}, hardware)
    assert report.seconds == pytest.approx(3 + route.latency)
    assert (report.links[0].name, report.links[0].bytes) == (route.links[0].name, 1e9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('"path": ["a"]', "flows[1]: the key 'size' is missing"),
        ('"size": 1, "pathh": []', "flows[1].pathh: there is no such key; did you mean 'path'?"),
        ('"size": -1', "flows[1].size: a size must be finite and 0 or more"),
        ('"size": NaN', "flows[1].size: a size must be finite"),
        ('"size": true', "flows[1].size: a size must be a number"),
        ('"size": "1 parsec"', "flows[1].size: '1 parsec' is not a size"),
        ('"size": 1, "size": 2', "flows[1].size: this key is there twice"),
        ('"size": 1', "flows[1].source: a flow needs a path, or a source and a destination"),
        ('"size": 1, "path": ["aa"]', "flows[1].path: there is no link 'aa'; did you mean 'a'?"),
        ('"size": 1, "path": [[]]', "flows[1].path[0]: must be a name"),
        ('"size": 1, "path": [], "after": [2]', "flows[1].after: there is no flow 2"),
        ('"size": 1, "path": [], "after": "y"', "flows[1].after: no flow is called 'y'"),
        ('"size": 1, "path": [], "name": "x", "after": "x"', "flows[1].after: 2 flows are called"),
        ('"size": 1, "path": [], "memory": 5', "flows[1].memory: its destination is not in"),
        ('"size": 1, "source": 0, "destination": 1', "flows[1].source: a route between devices"),
        ('"size": 1 "path": []', "this is not JSON: expecting ',' delimiter at column 12"),
    ],
)
def test_an_error_says_where(flows, keys, message):
    head = '{"links": {"a": {}},\n"flows": [{"size": 1, "path": [], "name": "x"},\n'
    code, out, err = flows(f"{head}{{{keys}}}\n]}}")
    assert (code, out) == (2, "")
    assert err.startswith(f"ringway: in, line 3: {message}")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", (), "the file is empty"),
        ("[]", (), "must be an object"),
        ("[" * 100_000, (), "nested too deeply"),
        ({"flows": [], "memories": {"gpu": 1}}, (), "no flow has this destination"),
        ({"flows": [], "links": {"a": {"limit": 0}}}, (), "links.a.limit: a limit must be from 1"),
        ({"flows": [], "when_full": "cry"}, (), "one of wait, retry, fail"),
        ({"flows": [], "links": {"gpu0->x": {}}}, ("--topology", "dgx-a100"), "no such link"),
        ("from,to,size\n0,1,1\n0,9,1", ("--topology", "dgx-a100"), "line 3: destination: there"),
        ({"flows": []}, ("--nodes", "2"), "go with --topology"),
        ({"flows": []}, ("--trace", "in"), "it is an input"),
        ("", ("--trace", "."), "it is a folder"),
        ({"flows": []}, ("--trace", "nowhere/t.json"), "no folder"),
    ],
    ids=itertools.count(),
)
def test_bad_files_and_options_are_refused(flows, content, arguments, message):
    code, out, err = flows(content, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_null_is_the_default_and_a_list_of_one_may_be_its_item():
    link = {"bandwidth": 10, "limit": 1.0, "changes": {"at": 1, "bandwidth": 5}, "fail": None}
    flow = {"name": 7, "size": 20, "path": "path", "start": None, "priority": None}
    report = run_flows({"links": {"path": link}, "flows": flow, "retry_delay": None})
    (result,) = report.flows
    assert (result.name, result.start, result.finish) == ("7", 0, 3)
    assert (type(result.size), type(result.start)) == (float, float)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('"links": {"a": {},\n"b.c": {"latensy": 1}}', "links.b.c.latensy: there is no such key;"),
        ('"links": {"a": {"changes":\n[{"at": 1}]}}', "links.a.changes[0]: the key 'bandwidth' is"),
        ('"links": {"a": {"changes": {\n"x": 1}}}', "links.a.changes[0].x: there is no such key"),
        ('"links": {"a": {\n"shared": "no"}}', "links.a.shared: must be true or false"),
        ('"memories": {"a": 1,\n"b": "much"}', "memories.b: 'much' is not a size"),
        ('"memories":\n{"\\ud800": 1}', "memories: half a surrogate pair"),
    ],
)
def test_an_error_names_its_link_or_memory(flows, keys, message):
    code, _, err = flows(f'{{"flows": [], {keys}}}')
    assert code == 2
    assert err.startswith(f"ringway: in, line 2: {message}")


def test_a_flow_that_can_never_finish_is_an_error(flows):
    links = {"a": {"bandwidth": 10, "fail": 1}}
    case = {"links": links, "flows": [{"name": "big\x1b\n", "size": 20, "path": ["a"]}]}
    code, out, err = flows(case, "--json")
    assert (code, out) == (1, "")
    assert "flow big\\x1b\\n waits for link a, which has failed" in err


def test_many_flows_make_a_short_table_a_plot_and_a_trace_without_overlaps(flows):
    many = [{"size": 1 + n % 7, "path": ["a"], "start": n / 3, "name": "$^"} for n in range(200)]
    code, out, _ = flows({"links": LINKS, "flows": many}, "--trace", "t.json", "--plot", "p.svg")
    assert code == 0
    assert len(out.splitlines()) < 60
    assert "200 finished" in out
    assert "200 flows" in Path("p.svg").read_text()
    slices = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(slices) == 200
    ends = {}
    for event in slices:
        start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
        assert start >= ends.get(event["tid"], 0)
        ends[event["tid"]] = start + length
    assert 1 < len(ends) < 200


def test_a_long_run_shows_progress_on_stderr(flows, monkeypatch):
    monkeypatch.setattr(progress, "_IN_LOG", (0, 0))
    case = {"links": LINKS, "flows": [{"size": 1, "path": ["a"], "start": n} for n in range(200)]}
    _, out, err = flows(case, "--json")
    assert len(json.loads(out)["flows"]) == 200
    assert " of 200 flows done" in err
