"""A queued job that is ended has time to save its work."""

import signal
import sys
import time

import msgspec
import pytest

from ringway.scheduler.protocol import Spec
from tests.support import queue as queueing
from tests.support.queue import output, processes_of, sh, states, until

pytestmark = pytest.mark.slow

queue, cli = queueing.queue, queueing.cli


def saving(seconds):
    return sh(f"trap 'sleep {seconds}; echo saved; exit' TERM; echo ready; sleep 600 & wait")


def test_every_way_to_end_a_job_gives_it_the_default_grace(queue):
    queue.start_server(cpus=3)
    jobs = [queue.submit(saving(5.5), time_limit=limit) for limit in (1, None, None)]
    until(lambda: all(output(queue, job) for job in jobs) and queue.job(jobs[0]).started)
    queue.cancel(jobs[1])
    time.sleep(1)
    queue.stop_server(cancel=True)
    assert states(queue, *jobs) == ["timed-out", "cancelled", "cancelled"]
    assert [output(queue, job) for job in jobs] == ["ready\nsaved\n"] * 3
    assert queue.job(jobs[0]).grace == 30


def test_a_jobs_own_grace_outlasts_the_server(queue, cli):
    queue.start_server(cpus=1)
    first = queue.submit(["sleep", "600"], grace="1h")
    job = int(cli("submit --grace 0 --", *saving(2))[1])
    queue.stop_server()
    queue.cancel(first, wait=True)
    until(lambda: output(queue, job))
    queue.cancel(job, wait=True)
    assert (output(queue, job), queue.job(job).exit_code) == ("ready\n", 137)
    assert [one.grace for one in queue.jobs()] == [3600, 0]


def test_the_survivor_of_a_failed_rank_can_save(queue):
    script = """if True:
        import os, time, ringway
        world = ringway.init()
        world.barrier()
        try:
            os._exit(7) if world.rank else world.recv_object(1)
        except ringway.RankFailedError:
            time.sleep(3)
            print("saved")
    """
    (job,) = queue.wait(queue.submit([sys.executable, "-c", script], ranks=2, cpus=0.1), timeout=60)
    assert (job.exit_code, output(queue, job.id)) == (7, "[0] saved\n")


def test_user_signals_end_neither_server_nor_agent(queue):
    assert states(queue, queue.submit(["true"])) == ["succeeded"]
    (server,) = processes_of(queue._state_dir.root, "server.daemon")
    (agent,) = processes_of(queue._state_dir.root, "queue_agent.local")
    for process in (server, agent):
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGUSR2)
    job = queue.submit(sh("echo $PPID"))
    queue.wait(job, timeout=60)
    assert (queue.status().pid, int(output(queue, job))) == (server.pid, agent.pid)


def test_a_job_without_newer_options_is_packed_as_an_older_server_takes_it():
    spec = Spec((b"true",), b"/", 0, 1, None, ({"cpus": 1.0},), None, 0, (), "fast")
    fields = ["Spec", [b"true"], b"/", 0, 1, None, [{"cpus": 1.0}], None, 0, [], "fast"]
    assert msgspec.msgpack.decode(spec.pack()) == fields
    for one in (spec, msgspec.structs.replace(spec, group=None, grace=0.0)):
        assert msgspec.msgpack.decode(one.pack(), type=Spec) == one
