"""The states that a job's `WorkerGroup` goes through, as the debug log shows them."""

import re

import pytest

from tests.support.launcher import Lab

FAIL = "sys.exit(3) if rank else time.sleep(100)"


@pytest.mark.parametrize(
    ("ranks", "body", "states"),
    [
        (1, "pass", "RUNNING CLEANING_UP DONE"),
        (2, FAIL, "RUNNING FAILING STOPPING CLEANING_UP DONE"),
        (1, "os.kill(os.getppid(), 15); time.sleep(100)", "RUNNING STOPPING CLEANING_UP DONE"),
    ],
)
def test_each_change_of_state_is_logged(tmp_path, ranks, body, states):
    with Lab(tmp_path) as lab:
        result = lab.run(ranks, body, env={"RINGWAY_LOG": "debug"})
    changes = re.findall(r"worker_group: the job: (\w+) -> (\w+)", result.stderr)
    assert changes == list(zip(["STARTING", *states.split()], states.split(), strict=False))


def test_the_start_and_end_of_each_rank_are_logged(tmp_path):
    with Lab(tmp_path) as lab:
        body = "print(os.getpid(), flush=True); os.kill(os.getpid(), 9)"
        result = lab.run(1, body, env={"RINGWAY_LOG": "debug"})
    pid = result.stdout.split()[-1]
    assert f"the job: rank 0 started as pid {pid}\n" in result.stderr
    assert f"the job: rank 0, pid {pid}, was killed by SIGKILL" in result.stderr
