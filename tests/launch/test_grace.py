"""A job that is asked to end has time to save its work, and SIGUSR1 and SIGUSR2 reach its ranks."""

import os
import signal
import sys
import time

import psutil
import pytest

from ringway.launch import run_job
from tests.support.cases.run import CHECKPOINT, COUNT_SIGNALS, finish
from tests.support.fake_backend import FakeBackend
from tests.support.launcher import RINGWAY, Lab, read_until, wait_until

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("where", ["one node", "two nodes"])
FOREVER = ("--grace", "1000")  # a test that waits for it fails


@pytest.fixture
def where():
    return "one node"


@pytest.fixture
def lab(tmp_path, where):
    with Lab(tmp_path) as lab:
        if where == "two nodes":
            lab.env |= FakeBackend(tmp_path, {"a": [], "b": []}).env
        yield lab
        wait_until(lambda: not lab.processes())


@pytest.fixture
def start(lab, where):
    def start(n, body, *flags, ready=None):
        job = lab.start(n, body, *flags, *(["--engine", "slurm"] * (where == "two nodes")))
        read_until(job.stdout.fileno(), b"ready", n if ready is None else ready)
        return job

    return start


def signal_all(lab, number):
    for process in lab.processes():
        process.send_signal(number)


@BOTH
@pytest.mark.parametrize("to_all", [False, True], ids=["launcher", "all processes"])
def test_ranks_get_sigterm_once_and_save_together(lab, start, to_all):
    job = start(2, CHECKPOINT.format(seconds=3.5 if to_all else 1))
    signal_all(lab, signal.SIGTERM) if to_all else job.terminate()
    code, out, err = finish(job)
    assert (code, err) == (143, "ringway: the job was ended by SIGTERM.\n")
    assert sorted(out.splitlines()) == ["[0] saved [15] 2", "[1] saved [15] 2"]


@BOTH
def test_ranks_that_end_early_do_not_shorten_the_others_grace(start):
    body = """
        def answer(*_):
            if rank == 0:
                time.sleep(3.5)
                print("saved")
            sys.exit(143 if rank == 1 else 0)
        if rank < 3:
            signal.signal(signal.SIGTERM, answer)
        print("ready")
        while True:
            time.sleep(0.02)
    """
    job = start(4, body)
    job.terminate()
    assert finish(job) == (143, "[0] saved\n", "ringway: the job was ended by SIGTERM.\n")


@BOTH
@pytest.mark.parametrize("grace", [0, 1])
def test_ranks_are_killed_when_the_grace_is_over(start, grace):
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); time.sleep(999)"
    job = start(2, body, "--grace", str(grace))
    began = time.monotonic()
    job.terminate()
    assert finish(job)[0] == 143
    assert grace < time.monotonic() - began < 25


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda one: one.name)
def test_a_program_keeps_its_grace_when_its_shell_dies(lab, number):
    lab.script(CHECKPOINT.format(seconds=1.5))
    shell = f"sleep 999 & {sys.executable} job.py; :"
    job = lab.popen([*RINGWAY, "run", "-n", "1", *FOREVER, "--", "sh", "-c", shell])
    read_until(job.stdout.fileno(), b"ready")
    job.send_signal(number)
    assert finish(job)[:2] == (128 + number, f"[0] saved [{number}] 1\n")


def test_ctrl_c_says_what_it_waits_for_and_a_second_one_kills(start):
    job = start(1, CHECKPOINT.format(seconds=999), *FOREVER)
    job.send_signal(signal.SIGINT)
    read_until(job.stderr.fileno(), b"the ranks have 1000 s to end; Ctrl-C again kills them now")
    job.send_signal(signal.SIGINT)
    assert finish(job) == (130, "", "ringway: the job was ended by SIGINT.\n")


def test_a_signalled_node_keeps_its_grace_when_the_launcher_is_killed(tmp_path):
    with Lab(tmp_path) as lab:
        lab.env |= FakeBackend(tmp_path, {"a": []}).env
        body = CHECKPOINT.format(seconds=4) + "    print('x' * 10**6); touch('saved')"
        job = lab.start(1, body, "--engine", "slurm")
        read_until(job.stdout.fileno(), b"ready")
        (coordinator,), (shim,) = lab.processes("agent_main"), lab.processes("backends.node_shim")
        shim.terminate()
        wait_until((tmp_path / "saving").exists)
        coordinator.kill()
        job.kill()
        wait_until(lambda: not lab.processes())
        assert (tmp_path / "saved").exists()


@BOTH
def test_the_survivors_of_a_failure_can_save(start):
    body = """
        import ringway
        def save(*_):
            time.sleep(3.5)
            print("saved")
            sys.exit(1)
        world = ringway.init()
        if rank == 1:
            signal.signal(signal.SIGTERM, save)
        world.barrier()
        print("ready")
        if rank == 2:
            os._exit(7)
        try:
            time.sleep(999) if rank else world.recv_object(2)
        except ringway.RankFailedError:
            save()
    """
    job = start(3, body)
    code, out, err = finish(job)
    assert (code, sorted(out.splitlines())) == (7, ["[0] saved", "[1] saved"])
    assert "rank 2 exited with code 7" in err


FAIL_WITH_A_THREAD = """
    import ringway, threading
    world = ringway.init()
    world.barrier()
    print("ready")
    if rank == 1:
        os._exit(7)
    threading.Thread(target=time.sleep, args=[999]).start()
    try:
        world.recv_object(1)
    except ringway.RankFailedError:
        {handler}
        raise
"""


@BOTH
def test_a_thread_does_not_keep_a_rank_that_has_not_caught_the_failure(start):
    code, _, err = finish(start(2, FAIL_WITH_A_THREAD.format(handler=""), *FOREVER))
    assert (code, "rank 1 exited with code 7" in err, "waiting" in err) == (7, True, False)


def test_the_launcher_names_a_rank_that_handles_a_failure_and_ends_it_afterwards(lab, start):
    handler = "wait_for_file('stop'); print('saved')"
    job = start(2, FAIL_WITH_A_THREAD.format(handler=handler), *FOREVER)
    read_until(job.stderr.fileno(), b"the job has failed; waiting up to 997 s for rank 0 to end")
    (lab.folder / "stop").touch()
    assert finish(job)[:2] == (7, "[0] saved\n")


def test_a_ranks_children_can_trap_user_signals(lab):
    body = """
        import ringway, subprocess
        ringway.init()
        for name in ("USR1", "USR2"):
            os.system(f"trap 'echo {name}' {name}; kill -{name} $$")
            print(subprocess.call(["sh", "-c", f"kill -{name} $$"]))
    """
    assert finish(lab.start(1, body)) == (0, "[0] USR1\n[0] -10\n[0] USR2\n[0] -12\n", "")


def test_a_user_signal_after_init_waits_for_the_handler(lab, start):
    body = """
        import ringway
        ringway.init()
        print("ready")
        wait_for_file("handle")
        def handle(*arguments):
            os.write(1, b"got\\n")
            callable(before) and before(*arguments)
        before = signal.getsignal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handle)
        wait_for_file("stop")
    """
    job = start(2, body)
    job.send_signal(signal.SIGUSR1)
    signal_all(lab, signal.SIGUSR2)
    time.sleep(0.6)  # time for both to arrive
    (lab.folder / "handle").touch()
    assert read_until(job.stdout.fileno(), b"got\n", 2).count(b"got") == 2
    time.sleep(0.6)  # time for a duplicate to arrive
    (lab.folder / "stop").touch()
    assert finish(job) == (0, "", "")


@BOTH
def test_user_signals_reach_each_rank_once_and_end_none(lab, start):
    job = start(3, COUNT_SIGNALS)
    job.send_signal(signal.SIGUSR1)
    read_until(job.stdout.fileno(), b"got", 2)
    job.send_signal(signal.SIGUSR1)
    read_until(job.stdout.fileno(), b"got", 2)
    signal_all(lab, signal.SIGUSR2)
    read_until(job.stdout.fileno(), b"got", 2)
    time.sleep(0.6)  # time for a duplicate to arrive
    (lab.folder / "stop").touch()
    code, out, err = finish(job)
    assert (code, err) == (0, "")
    assert sorted(out.splitlines()) == ["[0] [10, 10, 12]", "[1] [10, 10, 12]", "[2] []"]


@BOTH
def test_a_user_signal_during_the_start_waits_for_the_handler(lab, where):
    body = """
        time.sleep(0.6)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("got it")))
        while True:
            time.sleep(0.02)
    """
    job = lab.start(2, body, *(["--engine", "slurm"] * (where == "two nodes")))
    wait_until(psutil.Process(job.pid).children)
    job.send_signal(signal.SIGUSR1)
    code, out, err = finish(job)
    assert (code, out.count("got it"), err) == (0, 2, "")


@pytest.mark.parametrize(
    "shell",
    ["trap 'echo got' USR1; echo ready; until [ -e stop ]; do sleep 0.05; done", "$0 job.py; :"],
    ids=["its trap", "its program"],
)
def test_a_user_signal_finds_the_handler_of_a_shell_script(lab, shell):
    lab.script(COUNT_SIGNALS)
    job = lab.popen([*RINGWAY, "run", "-n", "1", "--", "sh", "-c", shell, sys.executable])
    read_until(job.stdout.fileno(), b"ready")
    job.send_signal(signal.SIGUSR1)
    read_until(job.stdout.fileno(), b"got")
    (lab.folder / "stop").touch()
    assert finish(job)[::2] == (0, "")


def test_run_job_passes_a_user_signal_on_and_calls_the_callers_handler(capsys):
    received = []
    before = signal.signal(signal.SIGUSR2, lambda number, _: received.append(number))
    script = f"trap 'echo got; exit' USR2; kill -USR2 {os.getpid()}; while :; do sleep 0.05; done"
    try:
        outcome = run_job(["sh", "-c", script], 1, stdin=False, grace=0)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert (outcome.exit_code, received, capsys.readouterr().out) == (
        0,
        [signal.SIGUSR2],
        "[0] got\n",
    )


@pytest.mark.parametrize("grace", [-1, float("nan"), float("inf"), "-1", "nan", "soon", "", None])
def test_a_bad_grace_is_refused(grace):
    with pytest.raises(ValueError, match=r"grace=.* is not valid; it takes 0 to 86400 seconds"):
        run_job(["true"], 1, grace=grace)


@pytest.mark.parametrize("shell", ["", "{} | cat", "trap : TERM; {} | cat"])
def test_a_program_that_saves_keeps_its_helpers_until_it_ends(lab, tmp_path, shell):
    (tmp_path / "saver.py").write_text(
        "import signal, subprocess, time\n"
        "helper, asked = subprocess.Popen(['sleep', '1000'], stdout=subprocess.DEVNULL), []\n"
        "signal.signal(signal.SIGTERM, lambda *_: asked.append(1))\n"
        "print('ready', flush=True)\n"
        "while not asked: time.sleep(0.02)\n"
        "time.sleep(0.6)\n"
        "print('saved', helper.poll(), len(asked))\n"
    )
    command = [sys.executable, str(tmp_path / "saver.py")]
    if shell:
        command = ["bash", "-c", shell.format(" ".join(command))]
    job = lab.popen([*RINGWAY, "run", "-n", "1", "--no-tag", *FOREVER, "--", *command])
    read_until(job.stdout.fileno(), b"ready", 1)
    job.terminate()
    assert finish(job) == (143, "saved None 1\n", "ringway: the job was ended by SIGTERM.\n")


def test_ranks_that_outlast_the_grace_period_are_named(start):
    body = 'rank and signal.signal(signal.SIGTERM, signal.SIG_IGN); print("ready"); time.sleep(99)'
    job = start(2, body, "--grace", "0.5")
    job.terminate()
    assert "killing rank 1 after the grace period of 0.5 s (--grace)." in finish(job)[2]
