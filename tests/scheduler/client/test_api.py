"""What users do with a queue. One server serves all of these tests."""

import os
import sys
import threading

import pytest

from ringway import DeadlineError
from ringway.scheduler import Client, RefusedError, State
from tests.support.queue import cleared_after, gated, is_gone, output, own_queue, sh, states, until


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with own_queue(tmp_path_factory.mktemp("state")) as client:
        client.start_server(cpus=4, gpus=2, memory="8GiB", resources={"licence": 1})
        yield client


@pytest.fixture
def client(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cleared_after(shared):
        yield shared


def test_a_job_runs_in_the_submitters_folder_and_environment(client, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environb, b"WORD", b"caf\xe9")
    monkeypatch.setenv("RINGWAY_TASK_ID", "7")
    script = 'pwd; echo "$WORD" "$1" "${RINGWAY_TASK_ID-none}" $RINGWAY_JOB_ID; echo no >&2; exit 3'
    id = client.submit([*sh(script), "sh", b"\xff"])
    (job,) = client.wait(id)
    assert (job.state, job.exit_code, job.attempts, job.command[-1]) == ("failed", 3, 1, "\\xff")
    assert job.submitted <= job.started <= job.ended
    assert [(piece.stream, piece.data) for piece in client.logs(id)] == [
        ("stdout", b"%s\ncaf\xe9 \xff none %d\n" % (bytes(tmp_path), id)),
        ("stderr", b"no\n"),
    ]
    assert "code 3" in client.why(id)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpus": 5}, "can never run: needs 5 CPUs"),
        ({"ranks": 3, "gpus": 1}, "can never run: needs 3 GPUs"),
        ({"memory": "9G"}, "can never run"),
        ({"nodes": 2}, "can never run"),
        ({"resources": {"dongle": 1}}, "dongle"),
        ({"gpus": 1.5}, "a share of one GPU"),
        ({"cpus": "nan"}, "cpus=nan is not valid"),
        ({"cpus": 0}, "needs some CPU"),
        ({"after": 999_999}, "unknown dependency: there is no job 999999"),
        ({"after": "one"}, "not a job's id"),
        ({"array": "5-1"}, "ends before it begins"),
        ({"array": []}, "no tasks"),
        ({"time_limit": 0}, "more than 0"),
        ({"retries": -1}, "retries=-1"),
        ({"priority": 1 << 70}, "priority"),
        ({"folder": "absent"}, "not a folder"),
        ({"env": {"PATH": "/absent"}}, "no such program on the PATH"),
        ({"command": ["./absent"]}, "no such file"),
        ({"command": ["/etc/passwd"]}, "not executable"),
        ({"command": []}, "no program"),
    ],
)
def test_refusals(client, options, words):
    before = client.counts()
    with pytest.raises(RefusedError, match=words):
        client.submit(**{"command": ["true"]} | options)
    assert client.counts() == before


def test_an_array_is_one_job_and_many_tasks(client):
    id = client.submit(sh("echo $RINGWAY_TASK_ID; [ $RINGWAY_TASK_ID != 4 ]"), array="0-6:2,9")
    after_one = client.submit(["true"], after=f"{id}.2")
    after_all = client.submit(["true"], after=id)
    assert states(client, f"{id}.0", f"{id}.4", id, after_one, after_all) == [
        "succeeded",
        "failed",
        "failed",
        "succeeded",
        "cancelled",
    ]
    assert client.job(id).tasks == {"succeeded": 4, "failed": 1}
    assert [job.label for job in client.jobs(id, tasks=True, states=["failed"])] == [f"{id}.4"]
    assert output(client, id).split() == ["0", "2", "4", "6", "9"]
    assert output(client, f"{id}.6") == "6\n"
    assert "task 4" in client.why(id)
    with pytest.raises(RefusedError, match="has no task 5"):
        client.wait(f"{id}.5")
    with pytest.raises(RefusedError, match="not an array"):
        client.cancel(f"{after_one}.0")


def test_single_tasks_and_whole_arrays_are_cancelled(client):
    id = client.submit(["sleep", "600"], array=range(5), cpus=4, retries=3)
    until(lambda: client.job(id).state == "running")
    assert client.cancel(f"{id}.1", f"{id}.0") == 2
    assert states(client, f"{id}.0", f"{id}.1") == ["cancelled"] * 2
    until(lambda: client.why(f"{id}.2") == "is running")
    assert client.why(id).startswith("has 1 running and 2 waiting; the next needs 4 CPUs")
    assert client.cancel(id) == 3
    assert client.wait(id)[0].tasks == {"cancelled": 5}
    assert client.cancel(id) == 0


def test_cancelling_ends_grandchildren_first(client):
    id = client.submit(sh("setsid sleep 600 & echo $!; wait"))
    grandchild = int(until(lambda: output(client, id)))
    client.cancel(id)
    assert states(client, id) == ["cancelled"]
    assert is_gone(grandchild)


def test_a_failure_cancels_a_chain_longer_than_the_stack(client, tmp_path):
    ids = [client.submit(gated("gate", "false"))]
    for _ in range(sys.getrecursionlimit() + 50):
        ids.append(client.submit(["/bin/true"], after=ids[-1]))
    assert client.why(ids[1]) == f"waits for job {ids[0]} to succeed"
    (tmp_path / "gate").touch()
    assert states(client, *ids) == ["failed"] + ["cancelled"] * (len(ids) - 1)
    late = client.submit(["true"], after=ids[0])
    assert client.why(late) == f"was cancelled: it depends on job {ids[0]}, which failed"


def test_retries_and_time_limits(client):
    flaky = client.submit(sh("echo $RINGWAY_ATTEMPT; [ $RINGWAY_ATTEMPT = 3 ]"), retries=5)
    hopeless = client.submit(["false"], retries=1)
    slow = client.submit(["sleep", "600"], time_limit="50ms", retries=1)
    ends = [(job.state, job.attempts) for job in client.wait(flaky, hopeless, slow)]
    assert ends == [("succeeded", 3), ("failed", 2), ("timed-out", 2)]
    assert [(piece.attempt, piece.data) for piece in client.logs(flaky)] == [
        (number, b"%d\n" % number) for number in (1, 2, 3)
    ]


def test_priorities_decide_the_order_and_can_change(client, tmp_path):
    licence = {"resources": {"licence": 1}}
    holder = client.submit(gated("gate"), **licence)
    ids = [
        client.submit(sh(f"echo {name} >> order"), priority=priority, **licence)
        for name, priority in (("low", -1), ("high", 5), ("raised", 0))
    ]
    client.set_priority(ids[2], 9)
    assert f"job {holder}" in client.why(ids[2])
    with pytest.raises(DeadlineError):
        client.wait(holder, timeout=0.01)
    (tmp_path / "gate").touch()
    client.wait(*ids)
    assert (tmp_path / "order").read_text().split() == ["raised", "high", "low"]


def test_gpus_are_shared_or_whole_and_variants_fall_back(client, tmp_path):
    show = gated("gate", "echo $CUDA_VISIBLE_DEVICES $RINGWAY_VARIANT")
    ids = [client.submit(show, gpus=gpus) for gpus in (0.5, 1, 0.5)]
    ids.append(client.submit(show, variants=[{"gpus": 1}, {"memory": "1G"}]))
    assert client.status().free == {"cpus": 0, "gpus": 0, "memory": 7 << 30, "licence": 1}
    (tmp_path / "gate").touch()
    assert [job.gpus for job in client.wait(*ids)] == [("0",), ("1",), ("0",), ()]
    assert [output(client, id).strip() for id in ids] == ["0 0", "1 0", "0 0", "1"]


def test_logs_are_followed_from_before_the_start_through_retries(client, tmp_path):
    first = client.submit(gated("start"))
    script = "echo a$RINGWAY_ATTEMPT; until [ -e end ]; do sleep 0.02; done; echo b; false"
    id = client.submit(sh(script), after=first, retries=1)
    pieces = client.logs(id, follow=True)
    threading.Timer(0.1, (tmp_path / "start").touch).start()
    assert next(pieces).data == b"a1\n"
    (tmp_path / "end").touch()
    assert b"".join(piece.data for piece in pieces) == b"b\na2\nb\n"


def test_a_job_submits_a_job_with_a_task_and_a_port_of_its_own(client):
    code = "from ringway.scheduler import Client; print(Client().submit(['env'], cpus=2))"
    parent = client.submit(
        [sys.executable, "-c", code], array=[3], env=os.environ | {"MASTER_PORT": "7"}
    )
    assert states(client, parent) == ["succeeded"]
    child = int(output(client, parent))
    assert states(client, child) == ["succeeded"]
    variables = dict(line.partition("=")[::2] for line in output(client, child).splitlines())
    assert "RINGWAY_TASK_ID" not in variables
    assert int(variables["MASTER_PORT"]) != 7


def test_listing_and_pruning(client):
    ids = [client.submit(["echo", "x"], name=f"sweep-{number}") for number in range(3)]
    running = client.submit(["sleep", "600"])
    client.wait(*ids)
    assert [job.id for job in client.jobs(name="sweep-*", limit=2)] == ids[1:]
    assert [job.id for job in client.jobs(states=[State.RUNNING])] == [running]
    with pytest.raises(RefusedError, match="has not ended"):
        client.prune(running)
    assert client.prune(older_than="1d", all=True) == 0
    assert client.prune(*[], older_than=0) == 0
    assert client.prune(ids[0]) == 1
    client.cancel(running)
    client.wait(running)
    assert client.prune(*[]) == 0
    with pytest.raises(RefusedError, match="not both"):
        client.prune(running, all=True)
    assert client.prune(all=True) == 3
    assert client.jobs() == []
    assert not list(client._state_dir.agent.glob("logs/*"))
    with pytest.raises(RefusedError, match="has been pruned"):
        client.why(running)
    assert client.submit(["true"]) == running + 1


def test_reading_an_unused_queue_starts_nothing(tmp_path):
    client = Client(tmp_path / "state")
    assert (client.jobs(), client.status(), client.stop_server(cancel=True)) == ([], None, None)
    assert (client.prune(all=True), sum(client.counts().values())) == (0, 0)
    with pytest.raises(RefusedError, match="there is no job 1"):
        client.wait(1)
    assert not (tmp_path / "state").exists()
