"""The queue's tests for both real backends. The importing module gives `cluster` and `engine`."""

import json
import os
import sys
from contextlib import contextmanager

import pytest

from ringway.scheduler import QueueError
from ringway.scheduler.client import connection
from tests.support.launcher import RINGWAY, Lab
from tests.support.queue import gated, output, own_queue, sh, states, until

GANG = """\
import os, ringway
print(*ringway.init().allgather_object(os.uname().nodename), os.environ["MASTER_ADDR"])
"""
# This script keeps the Slurm allocation while the test runs.
BATCH = '"$@" > "$0.new" 2>&1; mv "$0.new" "$0"; exec sleep 600'


def _refuse_to_start(*arguments):
    """Replace `connection._start`: a server started here would be outside the test hosts."""
    raise QueueError("the server has gone")


@contextmanager
def _served(cluster, engine, folder, env=()):
    """Start a server on node1, with a state folder that node2 lacks, and yield a client of it."""
    one, state = cluster.one, folder / "state"
    state.mkdir()
    one.run("mount", "--bind", "--mkdir", str(state), f"{one.private}/{folder.name}")
    env = cluster.env | {"RINGWAY_STATE_DIR": f"{one.private}/{folder.name}"} | dict(env)
    start = [*RINGWAY, "server", "start", "--engine", engine, "--json"]
    with Lab(folder, 120) as lab, pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "_start", _refuse_to_start)
        if engine == "slurm":
            salloc = ["salloc", "--quiet", "--no-kill", "--nodes=2", "--ntasks-per-node=2"]
            lab.popen([*cluster.enter, *salloc, "sh", "-c", BATCH, "started", *start], env)
            until((folder / "started").exists, 120)
            said = (folder / "started").read_text()
        else:
            done = lab.call([*cluster.enter, *start], env=env)
            said = done.stdout + done.stderr
        assert said.startswith("{"), said
        assert json.loads(said)["engine"] == engine
        (state / "queue" / os.uname().nodename).symlink_to(one.name)  # a queue for each host name
        with own_queue(state) as client:
            yield client


def test_a_queue_spreads_over_both_hosts_and_outlasts_one(cluster, engine, tmp_path):
    with _served(cluster, engine, tmp_path, {"RINGWAY_HEARTBEAT_TIMEOUT": "2"}) as queue:
        status = until(lambda: len((found := queue.status()).workers) == 2 and found)
        assert {w.name: w.capacity["cpus"] for w in status.workers} == {"node1": 2, "node2": 2}
        here = {"folder": tmp_path}

        gang = queue.submit([sys.executable, "-c", GANG], ranks=4, **here)
        (job,) = queue.wait(gang, timeout=90)
        assert job.state == "succeeded", output(queue, gang, "stderr")
        first, second = job.workers
        address = next(host.ip for host in cluster.hosts if host.name == first)
        line = f"{first} {first} {second} {second} {address}"
        assert sorted(output(queue, gang).splitlines()) == [f"[{n}] {line}" for n in range(4)]

        gate = tmp_path / "gate"
        task = sh(f"hostname; {gated(gate)[-1]}")
        kept = queue.submit(task, array="1-2", cpus=1.5, retries=1, **here)
        dropped = queue.submit(task, array="1-2", cpus=0.5, **here)
        for array in (kept, dropped):
            until(lambda array=array: sorted(output(queue, array).split()) == ["node1", "node2"])
        cluster.lose()
        gate.touch()
        assert states(queue, kept, dropped) == ["succeeded", "failed"]
        assert sorted(output(queue, kept).split()) == ["node1", "node1", "node2"]
        assert "its worker was lost: node2 " in queue.job(dropped).reason
        if engine == "slurm":
            cluster.mark_down()  # or the server's end waits for the lost node's srun
    until(lambda: not cluster.processes("ringway.launch"))
