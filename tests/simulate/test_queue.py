"""`ringway simulate queue`, and its readers."""

import io
import json
import sys

import pytest

from ringway.files import FileError
from ringway.simulate.queue import read_workload, replay
from tests import DATA
from tests.support.cli import call

needs_data = pytest.mark.skipif(not DATA.exists(), reason="the shared data is absent")
CASE = {
    "workers": [{"cpus": 12}],
    "jobs": [
        {"count": 2, "priority": 1, "variants": [{"cpus": 8}], "duration": 10},
        {"variants": [{"cpus": 4}], "duration": 20},
        {"variants": [{"cpus": 13}]},
    ],
}


def swf(*jobs, header="; MaxProcs: 8"):
    lines = (f"{n} {at} -1 {time} {size}" + " -1" * 13 for n, (at, time, size) in enumerate(jobs))
    return "\n".join([header, *lines])


@pytest.fixture
def command(capsys, monkeypatch):
    def run(text, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return call(capsys, "simulate", "queue", "-", *options)

    return run


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "in").write_text(content if isinstance(content, str) else json.dumps(content))
        return read_workload(tmp_path / "in", **options)

    return read


def test_json_compares_with_and_without_gap_filling(command):
    _, out, err = command(json.dumps(CASE), "--json")
    filled = json.loads(out)
    strict = filled["without_gap_filling"]
    assert (filled["started"], strict["started"]) == ([1, 1, 0], [1, 0, 0])
    assert (filled["makespan"], strict["makespan"]) == (20, 30)
    assert (filled["waits"]["mean"], strict["waits"]["mean"]) == pytest.approx((10 / 3, 20 / 3))
    assert (filled["utilisation"], strict["utilisation"]) == ({"cpus": 1}, {"cpus": 2 / 3})
    assert filled["never"] == [{"job": 2, "reason": "needs 13 CPUs, and the worker has 12"}]
    assert "job 2 can never start" in err


def test_the_table_and_a_refusal(command):
    assert "100.0%" in command(swf((0, 5, 8)))[1]
    code, _, err = command(swf((0, 5, 8)), "--workers", "0")
    assert (code, err.count("\n")) == (2, 1)


def test_running_jobs_keep_their_gpus(read):
    running = [{"worker": 0, "request": {"gpus": 0.6}, "duration": time} for time in (5, 9)]
    case = {"workers": [{"gpus": 2}], "running": running, "jobs": [{"variants": [{"gpus": 0.5}]}]}
    assert replay(read(case)).starts == [[5]]


def test_a_trace_spans_workers_and_leaves_out_the_unknown(read):
    workload = read(swf((0, 5, 6), (1, -1, 2), (2, 5, 4)), workers=2)
    assert workload.workers == [({"cpus": 4}, "")] * 2
    assert replay(workload).starts == [[0], [5]]
    assert "left out" in workload.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('{"workers": [', "line 1: this is not JSON"),
        ('{"jobs": [], "jobs": []}', "'jobs' twice"),
        ({"cases": []}, "--case"),
        (CASE | {"jobs": [{"prio": 1}]}, r"jobs\[0\]: .* unknown field prio"),
        (CASE | {"jobs": [{"variants": [{"cpus": -1}]}]}, r"variants\[0\]: cpus must be"),
        (CASE | {"jobs": [{"variants": [{}]}]}, "must ask for something"),
        (CASE | {"running": [{"worker": 1, "request": {"cpus": 1}}]}, "no worker 1"),
        (CASE | {"running": [{"worker": 0, "request": {"cpus": 13}}]}, "more than worker 0"),
        ("1 2 3", "line 1: .* 18 numbers"),
        (swf((0, "nan", 1)), "line 2: field 4"),
        (swf((0, 1, "1,5")), "line 2: field 5"),
    ],
)
def test_bad_files(read, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content)


@needs_data
def test_known_cases():
    for case in json.loads((DATA / "scheduler-cases.json").read_text())["cases"]:
        outcome = replay(read_workload(DATA / "scheduler-cases.json", case=case["name"]))
        assert [starts.count(0) for starts in outcome.starts] == case["expect"]["started"]


@needs_data
def test_a_real_trace_of_start_times_has_no_waits_on_its_own_machine():
    workload = read_workload(DATA / "traces/nasa-ipsc-1993.swf")
    assert replay(workload).starts == [[job.submit] for job in workload.jobs]


def test_a_trace_may_have_columns_of_its_own(tmp_path):
    job = "1 0 0 30 4 -1 -1 4 -1 -1 1 1 1 1 -1 1 -1 -1"
    (tmp_path / "a").write_text(f"; MaxNodes: 2\n{job} 7 short\n{job} 8 long ppn=4\n{job}\n")
    workload = read_workload(tmp_path / "a")
    assert [job.duration for job in workload.jobs] == [30] * 3
    assert workload.workers == [({"cpus": 4}, "")]
    (tmp_path / "a").write_text(f"{job}\n{job} {job}\n")
    with pytest.raises(FileError, match=r"line 2: .* has 36 words"):
        read_workload(tmp_path / "a")
