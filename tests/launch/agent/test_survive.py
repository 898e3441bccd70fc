"""`ringway run --survive`: who goes on, who is ended, and what the job's exit code is."""

import signal

import pytest

from ringway.launch.messages import RankExit, Report
from ringway.launch.outcome import cause_despite_survival
from tests.support.launcher import LabInside, read_until

HEAL = """
    import ringway
    world = ringway.init()

    def heal():
        try:
            world.barrier()
            world.barrier()
        except ringway.RankFailedError:
            return world.heal()
"""


@pytest.fixture
def lab(tmp_path):
    with LabInside(tmp_path) as lab:
        yield lab
        assert not lab.processes()


def launcher_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("ringway:")]


def test_survivors_go_on_after_a_kill_an_exception_and_an_exit(lab):
    body = """
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    world = heal()
    if rank == 1:
        raise ZeroDivisionError("oops")
    world = heal()
    if rank == 2:
        sys.exit(5)
    print(heal().members)
    """
    result = lab.run(4, HEAL + body, "--survive")
    assert (result.returncode, result.stdout) == (0, "[3] (3,)\n")
    killed, raised, exited = sorted(launcher_lines(result))
    assert killed.startswith("ringway: rank 0 was killed by SIGKILL; ")
    assert raised.startswith(("ringway: rank 1 exited with code 1;", "ringway: rank 1 raised Zero"))
    assert exited.startswith("ringway: rank 2 exited with code 5; ")


def test_a_survivor_that_fails_at_the_end_fails_the_job(lab):
    body = """
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    heal()
    sys.exit(3 if rank == 2 else 0)
    """
    result = lab.run(3, HEAL + body, "--survive")
    assert result.returncode == 3
    assert launcher_lines(result)[-1] == "ringway: the job failed: rank 2 exited with code 3."


def test_a_frozen_rank_is_evicted_if_it_wakes_and_ended_if_it_does_not(lab):
    body = """
    pids = world.allgather_object(os.getpid())
    if rank > 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            heal()  # it may learn of the other frozen rank first
        except ringway.EvictedError:
            touch("evicted")
            raise
    print(heal().members)
    wait_for_file("reported")
    os.kill(pids[1], signal.SIGCONT)
    wait_for_file("evicted")
    """
    job = lab.start(3, HEAL + body, "--survive", env={"RINGWAY_HEARTBEAT_TIMEOUT": "1"})
    reported = read_until(job.stderr.fileno(), b"goes on without it.\n", 2)
    (lab.folder / "reported").touch()
    out, err = job.communicate(timeout=30)
    assert (job.returncode, out) == (0, b"[0] (0,)\n")
    assert sorted(line[:21] for line in reported.splitlines()) == [
        b"ringway: rank 1 froze",
        b"ringway: rank 2 froze",
    ]
    assert b"ringway: rank" not in err


def test_a_rank_that_dies_before_the_group_forms_fails_the_job(lab):
    body = """
    if rank == 1 and os.environ["RINGWAY_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    import ringway
    try:
        ringway.init()
    except ringway.RankFailedError:
        pass
    """
    result = lab.run(2, body, "--survive", "--restarts", "1000")
    assert result.returncode == 137
    assert launcher_lines(result)[-1] == "ringway: the job failed: rank 1 was killed by SIGKILL."
    assert len(launcher_lines(result)) <= 2


def test_what_a_lost_rank_left_running_is_ended_while_the_job_goes_on(lab):
    body = """
    import fcntl
    lock = open("lock", "w")
    if rank == 1:
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "100"], stdout=lock)
        touch("locked")
        sys.exit(4)
    wait_for_file("locked")
    fcntl.flock(lock, fcntl.LOCK_EX)
    """
    result = lab.run(2, body, "--survive")
    assert result.returncode == 0
    assert result.stderr == "ringway: rank 1 exited with code 4; the job goes on without it.\n"


def test_ctrl_c_after_a_loss_is_only_a_ctrl_c(lab):
    job = lab.start(2, "sys.exit(4) if rank else time.sleep(100)", "--survive")
    read_until(job.stderr.fileno(), b"goes on")
    job.send_signal(signal.SIGINT)
    assert job.communicate(timeout=30)[1].endswith(b"the job was ended by SIGINT.\n")
    assert job.returncode == 130


KILLED, FINE = RankExit(1, -9), RankExit(0, 0)
DROPPED = RankExit(1, -9, dropped=True)
BLAMER = RankExit(0, 0, blames=((1, 0),))


@pytest.mark.parametrize(
    ("exits", "blame", "cause"),
    [
        ([KILLED, FINE], {}, None),
        ([FINE, KILLED], {}, None),
        ([RankExit(1, 1, dropped=True), FINE], {}, None),
        ([RankExit(1, 3), BLAMER], {0: (1,)}, None),
        ([KILLED, RankExit(1, 1, incarnation=1, joined=False), FINE], {}, None),
        ([FINE, RankExit(1, -15, forced=True, dropped=True)], {}, None),
        ([RankExit(1, 3), FINE], {}, 0),
        ([KILLED, RankExit(1, 1, incarnation=1), BLAMER], {}, 1),  # its predecessor was blamed
        ([KILLED, RankExit(2, 3), FINE], {2: (1,)}, 1),
        ([RankExit(0, 1), KILLED], {0: (1,)}, 1),  # nobody healed
        ([DROPPED, RankExit(0, 1)], {}, 1),
        ([DROPPED, RankExit(0, -9)], {}, 1),
        ([RankExit(0, -9), RankExit(1, 0, dropped=True)], {}, 0),
        ([DROPPED, RankExit(0, 1), RankExit(1, -9, True, incarnation=1, joined=False)], {}, 1),
    ],
)
def test_the_first_cause(exits, blame, cause):
    found = cause_despite_survival(Report(exits, blame, None, None, True, False, {}))
    assert (found and exits.index(found.rank_exit)) == cause


def test_without_ringway_a_failure_is_tolerated_if_a_rank_outlives_it():
    def cause(*exits):
        return cause_despite_survival(Report(list(exits), {}, None, None, False, False, {}))

    assert cause(RankExit(1, 3), FINE) is None
    assert cause(FINE, RankExit(1, 3)).rank_exit.status == 3


def test_a_loss_that_was_healed_is_not_blamed_when_the_last_survivor_fails(lab):
    body = """
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    heal()
    raise ZeroDivisionError("oops")
    """
    result = lab.run(2, HEAL + body, "--survive")
    assert result.returncode == 1
    assert launcher_lines(result)[-1].startswith(
        "ringway: the job failed: rank 1 exited with code 1."
    )
