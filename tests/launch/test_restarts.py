"""`ringway run --restarts`: replacements with --survive, and the whole job again without."""

import json
import signal
import sys

import pytest

from ringway.launch import run_job
from tests.support.launcher import LabInside, read_until

pytestmark = pytest.mark.slow

PRELUDE = """
    import json, ringway
    incarnation = int(os.environ["RINGWAY_RESTART_COUNT"])

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def until_whole(world, size):
        while True:
            try:
                world.agree(True)
                if world.size == size:
                    return world
                if world.size + world.replacements_waiting == size:
                    world = world.heal()
                time.sleep(0.01)
            except ringway.RankFailedError:
                world = world.heal()
"""

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "tcp"])


@pytest.fixture
def lab(tmp_path):
    with LabInside(tmp_path) as lab:
        yield lab
        assert not lab.processes()


def survive(lab, n, restarts, body, transport="auto", **options):
    flags = ("--survive", "--restarts", str(restarts))
    env = {"RINGWAY_TRANSPORT": transport} | options.pop("env", {})
    result = lab.run(n, PRELUDE + body, *flags, env=env, **options)
    assert result.returncode == 0, result.stderr
    return result


@TRANSPORTS
def test_rank_0_is_replaced_again_and_again(lab, transport):
    """Rank 0's replacements die before init, while waiting, as they join, and as a member."""
    body = """
    if rank == 0:
        print(json.dumps([os.environ["LOCAL_RANK"], sorted(os.sched_getaffinity(0))]))
    if incarnation == 1:
        sys.exit(3)
    if incarnation in (2, 3):
        from ringway.comm.agent_client import AgentClient
        def send(self, message, real=AgentClient.send):
            if type(message).__name__ == "Joined":
                die()
            real(self, message)
            if incarnation == 2:
                die()
        AgentClient.send = send
    world = ringway.init()
    while True:
        if rank == 0 and incarnation < 5:
            die()
        world = until_whole(world, 2)
        try:
            print(world.allgather_object(incarnation), world.members, world.joined, file=sys.stderr)
            break
        except ringway.RankFailedError:
            world = world.heal()
    """
    result = survive(lab, 2, 1000, body, transport)
    assert result.stdout.splitlines() == [result.stdout.splitlines()[0]] * 6
    assert result.stdout.startswith('[0] ["0", ')
    assert result.stderr.count("[0, 5] (1, 0) (1,)") == 2
    assert result.stderr.count("ringway: ") == 5
    assert "ringway: the replacement of rank 0 exited with code 3; " in result.stderr
    assert "a replacement starts (restart 5 of 1000).\n" in result.stderr


def test_the_longest_serving_come_first_and_local_ranks_stay(lab):
    body = """
    world = ringway.init()
    while True:
        world = until_whole(world, 3)
        try:
            incarnations = world.allgather_object(incarnation)
            world.agree(True)
            if max(incarnations) == 2:
                break
            if rank == (1, 0)[max(incarnations)]:
                die()
            world.barrier()
        except ringway.RankFailedError:
            world = world.heal()
    print(incarnations, world.members, world.joined, world.local_rank)
    """
    lines = sorted(survive(lab, 3, 2, body, "auto").stdout.splitlines())
    assert lines == [f"[{rank}] [0, 1, 2] (2, 1, 0) (2,) {rank}" for rank in range(3)]


@TRANSPORTS
def test_several_join_at_once_and_the_rest_of_the_lost_stay_away(lab, transport):
    body = """
    world = ringway.init()
    if rank > 0 and incarnation == 0:
        die()
    world = until_whole(world, 3)
    print(sorted(world.allgather_object(incarnation)))
    """
    result = survive(lab, 4, 2, body, transport)
    assert [line[4:] for line in result.stdout.splitlines()] == ["[0, 1, 2]"] * 3
    assert result.stderr.count("as no restart is left") == 1


def test_a_frozen_rank_is_replaced_once_and_a_waiting_replacement_ends_quietly(lab):
    body = """
    world = ringway.init()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        world.barrier()
    except ringway.RankFailedError:
        world = world.heal()
    while world.agree(True) and not world.replacements_waiting:
        time.sleep(0.01)
    """
    result = survive(lab, 2, 5, body, env={"RINGWAY_HEARTBEAT_TIMEOUT": "1"})
    [line] = result.stderr.splitlines()
    assert line.startswith("ringway: rank 1 froze")
    assert line.endswith("(restart 1 of 5).")


def test_a_replacement_that_fails_at_the_end_fails_the_job(lab):
    body = """
    world = ringway.init()
    if rank == 1 and incarnation == 0:
        print("first process", file=sys.stderr)
        die()
    until_whole(world, 2)
    assert incarnation == 0, "second process"
    """
    result = lab.run(2, PRELUDE + body, "--survive", "--restarts", "1")
    assert result.returncode == 1
    summary = result.stderr.partition("ringway: the job failed: rank 1 exited with code 1.")[2]
    assert "second process" in summary
    assert "first process" not in summary


def test_without_ringway_a_replacement_runs_to_its_end_and_rank_0s_reads_on(lab):
    body = """
    if rank == 1:
        wait_for_file("replaced")
    elif os.environ["RINGWAY_RESTART_COUNT"] == "0":
        sys.exit(1)
    else:
        touch("replaced")
        time.sleep(0.3)
        print(input())
    """
    result = lab.run(2, body, "--survive", "--restarts", "1", input="typed\n")
    assert (result.returncode, result.stdout) == (0, "[0] typed\n")


def test_nobody_is_replaced_once_no_member_is_left(lab):
    result = lab.ringway("run", "-n", "1", "--survive", "--restarts", "9", "--", "false")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "ringway: rank 0 exited with code 1; no other rank is running.",
        "ringway: the job failed: rank 0 exited with code 1.",
    ]


def test_a_job_inherits_no_restarts_from_the_one_around_it(capfd, monkeypatch):
    monkeypatch.setenv("RINGWAY_SPARES", "4")
    monkeypatch.setenv("RINGWAY_RESTART_COUNT", "2")
    run_job(["sh", "-c", "echo ${RINGWAY_SPARES-none} $RINGWAY_RESTART_COUNT"], 1)
    assert capfd.readouterr().out == "[0] none 0\n"


@pytest.mark.parametrize(("restarts", "code"), [(1, 7), (5, 0)])
def test_without_survive_the_whole_job_starts_again(lab, restarts, code):
    body = """
    import json
    count = int(os.environ["RINGWAY_RESTART_COUNT"])
    print(json.dumps([count, os.environ["RINGWAY_JOB"]]))
    sys.exit(7 if rank == 1 and count < 2 else 0)
    """
    result = lab.run(2, body, "--restarts", str(restarts), "--no-tag")
    counts, names = zip(*map(json.loads, result.stdout.splitlines()), strict=True)
    runs = min(restarts, 2) + 1
    assert (result.returncode, len(set(names))) == (code, runs)
    assert list(counts) == sorted([*range(runs)] * 2)
    assert result.stderr.splitlines()[:2] == [
        "ringway: the job failed: rank 1 exited with code 7.",
        f"ringway: the job starts again (restart 1 of {restarts}).",
    ]


def test_no_restart_after_a_signal_even_if_a_rank_had_failed(lab):
    body = """
    print("up")
    sys.exit(7) if rank else time.sleep(100)
    """
    job = lab.start(2, body, "--restarts", "3")
    read_until(job.stdout.fileno(), b"up", 2)
    job.send_signal(signal.SIGTERM)
    assert b"again" not in job.communicate(timeout=30)[1]
    assert job.returncode in (7, 143)


def test_no_restart_if_the_ranks_cannot_start(lab):
    (lab.folder / "bad").write_text("#!/nowhere\n")
    (lab.folder / "bad").chmod(0o755)
    result = lab.ringway("run", "-n", "1", "--restarts", "3", "--", "./bad")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("restarts", [-1, 10**30])
def test_an_absurd_number_of_restarts(restarts):
    with pytest.raises(ValueError, match=f"restarts, not {restarts}"):
        run_job([sys.executable], 2, survive=True, restarts=restarts)
