"""Which of the processes that inherit a rank's variables is the rank."""

import sys
import textwrap
import uuid
from importlib.util import find_spec

import pytest

from tests.support.rendezvous import TOKEN
from tests.support.rendezvous import site as site

pytestmark = pytest.mark.slow

# The variables of rank {n} of two.
LAUNCHERS = {
    "ringway": "RINGWAY_JOB={job} RINGWAY_RANK={n} RINGWAY_SIZE=2 RANK={n} WORLD_SIZE=2",
    "address": "RINGWAY_ADDRESS=127.0.0.1:{port} RINGWAY_RANK={n} RINGWAY_SIZE=2",
    "kubeflow": "RANK={n} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}",
    "torchrun": "TORCHELASTIC_RUN_ID={job} RANK={n} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
    "mpirun": "OMPI_COMM_WORLD_RANK={n} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
    "PMIX_NAMESPACE={job}",
    "srun": "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_PROCID={n} SLURM_STEP_NUM_TASKS=2 "
    "SLURM_STEP_NODELIST=localhost",
}

# Unlike the usual prelude, this one does not import ringway.
PRELUDE = """
import multiprocessing, os, subprocess, sys, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
number = int(os.environ["NUMBER"])

def add(value):
    import ringway
    os.write(1, b"%d " % ringway.init().allreduce(value))

def run_program(value, **variables):
    code = f"import os, ringway; os.write(1, b'%d ' % ringway.init().allreduce({value}))"
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | variables)

def run_fork(value):
    if not (pid := os.fork()):
        add(value)
        sys.exit()
    os.waitpid(pid, 0)

def run_worker(method, *work):
    worker = multiprocessing.get_context(method).Process(target=work[0], args=work[1:])
    worker.start()
    return worker
"""


def start(site, launcher, body, before=(), ranks=(0, 1)):
    """Run the ranks. Return each one's exit code, its and its children's sums, and its stderr."""
    (site.folder / "job.py").write_text(PRELUDE + textwrap.dedent(body))
    job, processes = uuid.uuid4().hex, []
    for n in ranks:
        words = LAUNCHERS[launcher].format(n=n, job=job, port=site.port).split()
        env = dict(word.split("=") for word in words) | {"NUMBER": str(n), "RINGWAY_TOKEN": TOKEN}
        processes.append(site.popen([*before, sys.executable, "job.py"], env, text=True))
    outputs = [process.communicate(timeout=90) for process in processes]
    return [
        (process.returncode, [int(word) for word in out.split()], err)
        for process, (out, err) in zip(processes, outputs, strict=True)
    ]


def warnings_in(error):
    """How many children have said that they are alone. Nothing else may have been said."""
    lines = [line for line in error.splitlines() if not line.startswith(" ")]
    assert all("RuntimeWarning: ringway: this process is a world of one" in one for one in lines)
    return len(lines)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_children_before_and_after_init_are_worlds_of_one(site, launcher):
    body = """
        import ringway
        def run_children():
            run_program(100).wait()
            run_fork(200)
            run_worker("fork", add, 300).join()
            run_worker("spawn", add, 400).join()
        if __name__ == "__main__":
            number and run_children()
            add(1)
            number and run_children()
            add(1)
    """
    first, (code, sums, error) = start(site, launcher, body)
    assert (first, code, sums) == ((0, [2, 2], ""), 0, [100, 200, 300, 400, 2] * 2)
    assert warnings_in(error) == 4  # from those before `init`


PYTHON_WRAPPER = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


@pytest.mark.parametrize("launcher", ["ringway", "kubeflow"])
def test_the_rank_may_be_behind_wrappers(site, launcher):
    shell = ["sh", "-c", '"$@" && "$@" && true', "sh"]
    before = ["timeout", "60", sys.executable, "-c", PYTHON_WRAPPER, *shell]
    assert start(site, launcher, "add(1)", before) == [(0, [2, 2], "")] * 2


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_importing_pytorch_claims_nothing_but_importing_ringway_after_it_does(site):
    body = """
        import torch
        assert "ringway" in torch.distributed.Backend.backend_list
        run_program(1).wait()
        import ringway
        number and run_program(100).wait()
        add(5)
    """
    first, (code, sums, error) = start(site, "kubeflow", body)
    assert (first, code, sums, warnings_in(error)) == ((0, [2, 10], ""), 0, [2, 100, 10], 1)


def test_a_child_of_a_rank_that_has_yet_to_import_ringway_gets_no_sum(site):
    body = """
        sys.exit(run_program(100).wait()) if number else add(1)
    """
    for code, sums, error in start(site, "ringway", body):
        assert (code, sums) == (1, [])
        assert "two processes could be rank 1 of this job" in error
        assert "-c import os, ringway" in error
        assert "job.py), runs what rank 0 runs" in error


def test_a_fork_from_before_the_import_says_that_it_is_alone(site):
    first, (code, sums, error) = start(site, "mpirun", "number and run_fork(100); add(1)")
    assert (first, code, sums) == ((0, [2], ""), 0, [100, 2])
    assert "this process is a world of one: it was forked from process" in error


WORKERS = [f"run_worker({method!r}, add, 1).join()" for method in ("fork", "spawn", "forkserver")]
CHILDREN = ["run_program(1).wait()", "run_fork(1)", *WORKERS]
MAIN = "if __name__ == '__main__':"


@pytest.mark.parametrize("launcher", ["ringway", "kubeflow"])
@pytest.mark.parametrize("child", CHILDREN)
def test_a_wrapper_that_imports_ringway_fails_and_is_told_what_to_do(site, launcher, child):
    body = f"import ringway\n{MAIN} {child}; print('child done', file=sys.stderr)"
    ((code, _, error),) = start(site, launcher, body, ranks=[0])
    at_once, _, at_exit = error.partition("child done\n")
    assert (code, warnings_in(at_once)) == (1, 1)
    assert "remove RINGWAY_JOINED" in at_once
    for shown in ("ran as a world of one", "job.py), had claimed", "remove RINGWAY_JOINED"):
        assert shown in at_exit
    assert ("-c import os, ringway" in at_exit) == ("run_program" in child)
    body = f"import ringway\n{MAIN} del os.environ['RINGWAY_JOINED']; {child}"
    assert start(site, launcher, body) == [(0, [2], "")] * 2


def test_a_wrapper_fails_though_it_leaves_its_worker_to_be_joined_at_exit(site):
    body = "import multiprocessing.util, ringway; run_worker('fork', add, 1)"
    ((code, _, error),) = start(site, "ringway", body, ranks=[0])
    assert (code, "never called init()" in error) == (1, True)


@pytest.mark.parametrize("launcher", ["ringway", "mpirun"])
@pytest.mark.parametrize("worker", WORKERS)
def test_a_worker_that_is_the_first_to_import_ringway_is_the_rank(site, launcher, worker):
    assert start(site, launcher, f"{MAIN} {worker}") == [(0, [2], "")] * 2


def test_a_worker_of_a_rank_that_has_yet_to_import_ringway_gets_no_sum(site):
    for _, sums, error in start(site, "ringway", f"{WORKERS[0]} if number else add(1)"):
        assert sums == []
        assert "two processes could be rank 1 of this job" in error


def test_a_child_that_asks_to_be_alone_is_not_warned(site):
    body = "import ringway; run_worker('fork', lambda: [ringway.init(size=1), add(7)]).join()"
    assert start(site, "ringway", body) == [(0, [7], "")] * 2


@pytest.mark.parametrize("launcher", ["ringway", "mpirun", "srun"])
def test_a_second_process_for_a_rank_is_told_who_has_it(site, launcher):
    body = """
        inherited = dict(os.environ)
        add(1)
        late = [sys.executable, "-c", "import ringway; ringway.init()"]
        sys.exit(subprocess.call(late, env=inherited))
    """
    for rank, (code, sums, error) in enumerate(start(site, launcher, body)):
        assert (code, sums) == (1, [2])
        claimants = error.partition(f"two processes claim to be rank {rank} of this job\n")[2]
        assert ["job.py" in line for line in claimants.splitlines()] == [True, False]


def test_a_script_that_is_a_job_of_one_may_run_programs(site):
    (site.folder / "job.py").write_text(PRELUDE + "import ringway; run_program(7).wait()")
    result = site.ringway("run", "-n", "1", "--no-tag", "job.py", env={"NUMBER": "0"})
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["7"], "")


@pytest.mark.parametrize("first", ["import ringway", "import ringway; ringway.init()"])
def test_programs_that_a_rank_gives_an_address_join_there(site, first):
    body = f"""
        {first}
        inner = dict(RINGWAY_ADDRESS="{site.address}", RINGWAY_SIZE="3")
        programs = [run_program(5, RINGWAY_RANK=n, **inner) for n in "012" if number]
        [program.wait() for program in programs]
        add(1)
    """
    assert start(site, "ringway", body) == [(0, [2], ""), (0, [15, 15, 15, 2], "")]


def test_a_child_that_outlives_a_claim_does_not_guess(site):
    body = """
        import ringway, time
        parent = os.getpid()
        if not os.fork():
            while os.getppid() == parent:
                time.sleep(0.01)
            add(1)
    """
    ((_, sums, error),) = start(site, "kubeflow", body, ranks=[0])
    assert sums == []
    assert "is a rank or a rank's child" in error


@pytest.mark.parametrize("launcher", ["kubeflow", "ringway"])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_set_their_own_rank_join_and_theirs_do_not(site, launcher, method):
    """Worker 0 sets the very values that it has inherited."""
    body = f"""
        import ringway
        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            os.environ["MASTER_PORT"] = "{site.port}"
            rank and run_worker({method!r}, add, 100).join()
            add(1)
        if __name__ == "__main__":
            for worker in [run_worker({method!r}, work, rank) for rank in range(2)]:
                worker.join()
    """
    ((code, sums, error),) = start(site, launcher, body, ranks=[0])
    assert (code, sums, warnings_in(error)) == (0, [100, 2, 2], 1)


def test_a_program_may_be_rank_0_and_start_the_others(site):
    """The other ranks run the same command, as with Lightning."""
    body = """
        import ringway
        if "RANK" not in os.environ:
            os.environ.update(RANK="0", WORLD_SIZE="3", MASTER_ADDR="localhost")
            for rank in "12":
                subprocess.Popen([sys.executable, "job.py"], env=os.environ | {"RANK": rank})
        add(1)
    """
    (site.folder / "job.py").write_text(PRELUDE + textwrap.dedent(body))
    env = {"NUMBER": "0", "MASTER_PORT": str(site.port)}
    result = site.call([sys.executable, "job.py"], env=env)
    assert (result.stdout, result.stderr) == ("3 3 3 ", "")
