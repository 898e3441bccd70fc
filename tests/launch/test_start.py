"""What a rank is started with, and the Python API."""

import io
import json
import os
import resource
import signal
import sys
import threading

import pytest

from ringway.launch import LaunchError, Outcome, run_job
from ringway.topology.cpus import usable_cores
from tests.support.launcher import RINGWAY, LabInside


@pytest.fixture
def lab(tmp_path):
    with LabInside(tmp_path) as lab:
        yield lab


SHOW = """
    import json
    print(json.dumps({"cpus": sorted(os.sched_getaffinity(0)), **os.environ}))
"""


def seen_by_ranks(lab, n, *flags, **options):
    result = lab.run(n, SHOW, "--no-tag", *flags, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda seen: seen["RANK"])


def test_ranks_get_their_variables_and_none_from_an_outer_job(lab):
    outer = {"RINGWAY_JOINED": "1", "RINGWAY_JOB": "outer", "RINGWAY_RANK": "7", "RANK": "7"}
    ranks = seen_by_ranks(lab, 3, env=outer)
    assert len(ranks) == 3
    for rank, seen in enumerate(ranks):
        assert seen["RINGWAY_RANK"] == seen["RANK"] == seen["LOCAL_RANK"] == str(rank)
        assert seen["RINGWAY_SIZE"] == seen["WORLD_SIZE"] == seen["LOCAL_WORLD_SIZE"] == "3"
        assert "RINGWAY_JOINED" not in seen
    (job,) = {seen["RINGWAY_JOB"] for seen in ranks}
    assert job not in ("outer", seen_by_ranks(lab, 1)[0]["RINGWAY_JOB"])


@pytest.mark.skipif(len(usable_cores()) < 2, reason="needs two cores")
def test_ranks_get_cores_of_their_own_unless_told_otherwise(lab):
    first, second = seen_by_ranks(lab, 2)
    assert not set(first["cpus"]) & set(second["cpus"])
    assert 1 <= int(first["OMP_NUM_THREADS"]) <= len(first["cpus"])
    for seen in seen_by_ranks(lab, 2, "--no-bind"):
        assert set(seen["cpus"]) == os.sched_getaffinity(0)


def test_the_users_own_choices_stand(lab):
    (seen,) = seen_by_ranks(lab, 1, env={"OMP_NUM_THREADS": "5", "PYTHONUNBUFFERED": ""})
    assert (seen["OMP_NUM_THREADS"], seen["PYTHONUNBUFFERED"]) == ("5", "")
    assert "OMP_NUM_THREADS" not in seen_by_ranks(lab, 1, env={"MKL_NUM_THREADS": "5"})[0]


def test_arguments_and_variables_need_not_be_utf8(lab):
    command = ["run", "-n", "1", "--", "sh", "-c", 'printf "%s%s" "$0" "$ODD"', b"\xff"]
    assert lab.ringway(*command, env={"ODD": "\udcfe"}, text=False).stdout == b"[0] \xff\xfe\n"


def test_a_command_that_an_error_suggests_is_quoted(lab):
    program = lab.folder / "a b; $(c)"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    assert lab.ringway("run", "-n", "1", program.name).stderr.endswith("-- 'a b; $(c)'\n")
    assert lab.ringway("run", "-n", "1", "--", program.name).stderr.endswith(" './a b; $(c)'\n")


def test_standard_input_goes_to_rank_0_only(lab):
    result = lab.run(2, "print(repr(sys.stdin.read()))", input="a\nb")
    assert sorted(result.stdout.splitlines()) == ["[0] 'a\\nb'", "[1] ''"]


def test_input_that_rank_0_does_not_read_is_left(lab):
    command = ["sh", "-c", '"$@"; cat', "sh", *RINGWAY, "run", "-n", "1", "--", "true"]
    assert lab.call(command, input="kept").stdout == "kept"


def test_closed_standard_streams_do_no_harm(lab):
    script = lab.script("print(sys.stdin.read()); touch(f'done{rank}')")
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *RINGWAY, "run", "-n", "2", script]
    assert lab.call(command).returncode == 0
    assert len(list(lab.folder.glob("done*"))) == 2


def with_file_limit(lab, option, *arguments):
    return lab.call(["sh", "-c", f'ulimit {option} 64; exec "$@"', "sh", *RINGWAY, *arguments])


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 512, reason="low hard limit")
def test_128_ranks_under_a_low_soft_limit_which_they_keep(lab):
    result = with_file_limit(lab, "-Sn", "run", "-n", "128", "--", "sh", "-c", "ulimit -n; sleep 1")
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == sorted(f"[{rank}] 64" for rank in range(128))


def test_a_low_hard_limit_is_named(lab):
    result = with_file_limit(lab, "-n", "run", "-n", "64", "--", "true")
    assert result.returncode == 2
    assert "ulimit -n" in result.stderr


def test_run_job_prints_through_sys_stdout_from_any_thread(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    outcomes = []
    command = ["sh", "-c", 'echo "$WORD $RANK"']
    threads = [
        threading.Thread(target=lambda: outcomes.append(run_job(command, 2, env={"WORD": "é"})))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [Outcome(0)] * 2
    assert sorted(sys.stdout.getvalue().splitlines()) == ["[0] é 0"] * 2 + ["[1] é 1"] * 2


def test_run_job_returns_the_cause_and_leaves_its_caller_as_it_was(capsys):
    def state():
        return signal.getsignal(signal.SIGINT), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    handler, descriptors = state()
    outcome = run_job(["sh", "-c", "exit $((RANK * 5))"], 2)
    assert (outcome.exit_code, outcome.rank) == (5, 1)
    assert "rank 1 exited with code 5" in outcome.summary
    assert capsys.readouterr() == ("", "")
    assert state()[0] is handler
    assert state()[1] <= descriptors


def test_run_job_refuses_what_cannot_run():
    with pytest.raises(ValueError, match="command"):
        run_job("true", 1)
    with pytest.raises(ValueError, match="RINGWAY_TIMEOUT"):
        run_job(["true"], 1, env={"RINGWAY_TIMEOUT": "soon"})
    with pytest.raises(ValueError, match="variable"):
        run_job(["true"], 1, env={"A=B": "C"})
    with pytest.raises(LaunchError, match="no program"):
        run_job(["no-such-program"], 1)
