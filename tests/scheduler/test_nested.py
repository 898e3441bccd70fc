"""Jobs that submit jobs, and so may be the ones that start a server."""

import os
import sys

import pytest

from ringway.launch.job import run_job
from tests.support import queue as queueing
from tests.support.queue import gated, own_queue, states

queue = queueing.queue


def submitting(command, folder):
    call = f"Client({str(folder)!r}).submit({command!r})"
    return [sys.executable, "-c", f"from ringway.scheduler import Client; {call}"]


@pytest.mark.parametrize("starter", ["a rank", "a job of another queue"])
def test_a_queue_outlasts_the_job_that_started_it(queue, tmp_path, starter):
    command = submitting(gated(tmp_path / "go"), tmp_path / "inner")
    with own_queue(tmp_path / "inner") as inner:
        if starter == "a rank":
            assert run_job(command, 1, stdin=False).exit_code == 0
        else:
            queue.wait(queue.submit(["true"]), timeout=60)  # which binds the agent's main thread
            assert states(queue, queue.submit(command)) == ["succeeded"]
            assert inner.status().capacity["cpus"] == queue.status().capacity["cpus"]
        assert os.sched_getaffinity(inner.status().pid) == os.sched_getaffinity(os.getpid())
        (tmp_path / "go").touch()
        assert states(inner, 1) == ["succeeded"]
