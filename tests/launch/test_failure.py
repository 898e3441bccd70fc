"""A rank fails: the others end, and the first cause is named."""

import time

import pytest

from ringway.launch.messages import RankExit
from ringway.launch.outcome import Cause, first_cause
from tests.support.launcher import LabInside


@pytest.fixture
def lab(tmp_path):
    with LabInside(tmp_path) as lab:
        yield lab


CONNECT = """
        from ringway.control import framing
        from ringway.control import messages
        from ringway.control import unix

        def agent():
            address = unix.local_address(os.environ["RINGWAY_JOB"], "keeper")
            return framing.Channel(unix.connect(address), messages.RankEnded)

        def blame(*culprits):
            with agent() as channel:
                channel.send(messages.FailureCause(rank, culprits))
"""


def test_the_first_cause_comes_last_and_the_others_are_ended(lab):
    body = """
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: print("asked to end", file=sys.stderr))
            touch("ready")
            time.sleep(100)
        wait_for_file("ready")
        raise ValueError("the real problem")
    """
    began = time.monotonic()
    result = lab.run(2, body, "--grace", "1")
    assert result.returncode == 1
    assert time.monotonic() - began > 2
    _, summary = result.stderr.split("[0] asked to end\n")
    assert "rank 1 exited with code 1" in summary.splitlines()[0]
    assert "Traceback" in summary
    assert summary.endswith("[1] ValueError: the real problem\n")
    assert not lab.processes()


def test_a_traceback_that_is_last_anyway_is_not_repeated(lab):
    result = lab.run(2, "assert rank == 0")
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.endswith("ringway: the job failed: rank 1 exited with code 1.\n")


def test_a_signal_gives_128_plus_its_number(lab):
    body = "sys.stderr.write('cut off'); os.kill(os.getpid(), signal.SIGKILL)"
    result = lab.run(1, body, "--no-tag")
    assert result.returncode == 137
    assert result.stderr == "cut off\nringway: the job failed: rank 0 was killed by SIGKILL.\n"


def test_ranks_learn_of_earlier_and_later_ends(lab):
    body = """
        if rank == 0:
            first = agent().receive()
            late = agent()
            assert late.receive() == first
            touch("go")
            print(first, late.receive())
        elif rank == 2:
            wait_for_file("go")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert lab.run(3, CONNECT + body).stdout == (
        "[0] RankEnded(rank=1, how='exited with code 0', blamed=()) "
        "RankEnded(rank=2, how='was killed by SIGKILL', blamed=())\n"
    )


def test_a_culprit_that_exits_after_its_victim_is_the_cause(lab):
    body = """
        if rank == 0:
            wait_for_file("ready")
            blame(1)
            sys.exit(1)
        channel = agent()
        touch("ready")
        channel.receive()
        sys.exit(7)
    """
    result = lab.run(2, CONNECT + body)
    assert result.returncode == 7
    assert "rank 1 exited with code 7" in result.stderr


def test_culprits_that_left_early_or_froze_are_named(lab):
    body = """
        if rank == 0:
            agent().receive()
            blame(1, 2)
            sys.exit(3)
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    result = lab.run(3, CONNECT + body)
    assert result.returncode == 3
    for words in ("rank 0 exited with code 3", "rank 1 had exited early", "rank 2 did not respond"):
        assert words in result.stderr
    assert not lab.processes()


def test_a_malformed_message_does_not_harm_the_agent(lab):
    body = """
        channel = agent()
        channel.socket.sendall(b"not a frame")
        assert channel.socket.recv(1) == b""
    """
    assert lab.run(1, CONNECT + body).returncode == 0


@pytest.mark.parametrize(
    ("blame", "rank"),
    [
        ({}, 0),
        ({0: [1], 1: [2]}, 2),
        ({0: [2, 1]}, 1),
        ({0: [1], 1: [0]}, 0),
        ({0: [1], 1: [2], 2: [1]}, 1),
        ({0: [0, 99]}, 0),
        ({1: [2]}, 0),
    ],
)
def test_blame_is_followed(blame, rank):
    exits = [RankExit(0, 1), RankExit(1, 1), RankExit(2, -9)]
    assert first_cause(exits, blame) == Cause(exits[rank])


def test_ranks_that_we_ended_are_no_cause():
    assert first_cause([RankExit(0, 0), RankExit(1, -15, forced=True)], {}) is None
