"""A process whose variables say that it has peers joins them, or says what to set."""

import json
import sys
from importlib.util import find_spec

import pytest

from ringway.comm.bootstrap import ports
from tests import ROOT
from tests.support.launcher import wait_until
from tests.support.rendezvous import TOKEN, WORK, free_port
from tests.support.rendezvous import cluster as cluster
from tests.support.rendezvous import site as site

pytestmark = [pytest.mark.slow, pytest.mark.hosts, pytest.mark.forked_ranks]
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

ATTEMPT = 'attempt("work", work)'
# `start_rank` names the files by RINGWAY_RANK, which these processes must not have in `init`.
OWN_FILES = 'del os.environ["RINGWAY_RANK"]'
NO_TORCH = 'sys.modules["torch"] = None'


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def kubeflow(rank, size, host, port):
    """What the PyTorchJob operator gives a pod."""
    return variables(f"""
        RANK={rank} WORLD_SIZE={size} MASTER_ADDR={host} MASTER_PORT={port} PET_NODE_RANK={rank}
        PET_NNODES={size} PET_NPROC_PER_NODE=auto PET_MASTER_ADDR={host} PET_MASTER_PORT={port}
    """)


def pod(site, rank, size, master="127.0.0.1", host=None, **more):
    return site.start_rank(rank, {}, host, kubeflow(rank, size, master, site.port) | more)


@pytest.fixture
def pair(cluster):
    one, two, _ = cluster.pair(None)
    cluster.add_host_name(two, "node1", "10.0.0.1")
    return one, two


@pytest.mark.parametrize("master", ["127.0.0.1", "localhost", "[::1]"])
def test_one_host_needs_no_pytorch_and_no_key(site, master):
    site.script(OWN_FILES, NO_TORCH, WORK, ATTEMPT)
    ranks = [pod(site, n, 3, master) for n in (2, 1, 0)]
    assert [rank["work"].value for rank in ranks] == [[n, 3, n, 3] for n in (2, 1, 0)]
    assert [(rank.wait(), rank.output()) for rank in ranks] == [(0, "")] * 3
    assert not (site.folder / "config").exists()


@pytest.mark.parametrize("own_name", ["node1", "10.0.0.1", "localhost"])
def test_pods_with_a_token_skip_a_port_that_is_taken(site, pair, own_name):
    taken = ports.derive(f"MASTER_PORT {site.port}")[0]
    hold = f"import socket; silent = rank or socket.create_server(('', {taken}))"
    site.script(OWN_FILES, NO_TORCH, hold, WORK, ATTEMPT)
    remote = pod(site, 1, 2, "node1", pair[1], RINGWAY_TOKEN=TOKEN)
    first = pod(site, 0, 2, own_name, pair[0], RINGWAY_TOKEN=TOKEN)
    assert [first["work"].value, remote["work"].value] == [[0, 2, 0, 1], [1, 2, 0, 1]]


def test_pods_that_share_no_home_are_told_to_set_a_token(site, pair):
    site.script(OWN_FILES, WORK, ATTEMPT)
    first = pod(site, 0, 2, "node1", pair[0], RINGWAY_WARN_AFTER="0.2")
    refused = pod(site, 1, 2, "node1", pair[1], XDG_CONFIG_HOME=str(site.folder / "other"))["work"]
    assert refused.error == "MismatchError"
    assert "give every rank the same RINGWAY_TOKEN" in refused.text
    wait_until(lambda: "give every rank the same RINGWAY_TOKEN" in first.output())
    assert pod(site, 1, 2, "node1", pair[1])["work"].value == [1, 2, 0, 1]  # with the same home


def test_jobs_with_one_port_and_different_masters_stay_apart(site, pair):
    """Each host has the rank 0 of one job, and the rank 1 of the other."""
    site.script(OWN_FILES, 'note("sum", init().allreduce(10 ** rank))')
    ranks = [
        site.start_rank(2 * job + n, {}, pair[job ^ n], kubeflow(n, 2, pair[job].ip, site.port))
        for n in range(2)
        for job in range(2)
    ]
    assert [rank["sum"].value for rank in ranks] == [11, 1100, 11, 1100]


def test_two_jobs_with_one_master_are_named(site):
    site.script(OWN_FILES, WORK, ATTEMPT)
    first = pod(site, 0, 2, RINGWAY_WARN_AFTER="0.1")
    wait_until(lambda: "still waiting" in first.output())
    second = site.start_rank(2, {}, env=kubeflow(0, 2, "127.0.0.1", site.port))
    for shown in (f"process {first.process.pid}", f"process {second.process.pid}", "MASTER_PORT"):
        assert shown in second["work"].text


@needs_torch
@pytest.mark.parametrize("store_first", [True, False])
def test_pytorch_keeps_master_port_for_its_store(site, pair, store_first):
    body = f"""
        import torch, torch.distributed as dist, ringway.torch
        def add_up(name):
            dist.all_reduce(x := torch.ones(1))
            note(name, int(x))
            dist.destroy_process_group()
        open_store = lambda: next(dist.rendezvous("env://"))[0]
        store = {store_first} and open_store()
        ringway.torch.init_process_group()
        add_up("ours")
        dist.init_process_group("ringway")
        add_up("theirs")
    """
    site.script(OWN_FILES, body)
    ranks = [pod(site, n, 2, "10.0.0.1", pair[n]) for n in range(2)]
    assert [(rank["ours"].value, rank["theirs"].value) for rank in ranks] == [(2, 2)] * 2


TF_CONFIG = {"cluster": {"chief": ["a:1"], "worker": ["b:1"], "ps": ["c:1"]}}


def tf_config(role):
    return "TF_CONFIG=" + json.dumps(TF_CONFIG | {"task": {"type": role}}, separators=",:")


# Each says that this is the second of two processes, and not how to reach the first.
SECOND_OF_TWO = [
    "PMI_RANK=1 PMI_SIZE=2",
    "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1",
    "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2",
    "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 PMI_RANK=1 PMI_SIZE=2",
    "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_RANK=1",
    "HOROVOD_RANK=1 HOROVOD_SIZE=2",
    "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2",
    "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2",
    "PROCESS_ID=1 NUM_PROCESSES=2 COORDINATOR_PORT=6666",
    "PET_NODE_RANK=1 PET_NNODES=2",
    "AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_NUM_NODES=2",
    "SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2",
    'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2',
    tf_config("worker"),
]
REFUSED = dict.fromkeys(SECOND_OF_TWO, "as rank 1 of 2") | {
    "PMI_RANK=0 PMI_SIZE=2": "RINGWAY_ADDRESS",
    "PMIX_RANK=1": "set RINGWAY_RANK, RINGWAY_SIZE, and RINGWAY_ADDRESS",
    "ALPS_APP_PE=3": "ALPS_APP_PE='3'",
    "PALS_RANKID=0 PALS_LOCAL_SIZE=4 PMIX_RANK=0": "Cray PALS",
    "PET_NNODES=1:4": "PET_NNODES='1:4'",
    "TF_CONFIG={": "TF_CONFIG='{'",
    "WORLD_SIZE=2": "RANK is not set",
    "WORLD_SIZE=2 RANK=0": "MASTER_ADDR is not set",
    "RANK=1 MASTER_ADDR=127.0.0.1": "WORLD_SIZE is not set",
    "WORLD_SIZE=two RANK=0 MASTER_ADDR=127.0.0.1": "WORLD_SIZE='two'",
    "WORLD_SIZE=2 RANK=-1 MASTER_ADDR=127.0.0.1": "RANK='-1'",
    "WORLD_SIZE=2 RANK=2 MASTER_ADDR=127.0.0.1": "RANK='2'",
    "WORLD_SIZE=0 RANK=0": "WORLD_SIZE='0'",
    "WORLD_SIZE=2 RANK=1 MASTER_ADDR=127.0.0.1:80": "is no host",
    "WORLD_SIZE=8 RANK=1 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=4": "with torchrun",
}
ALONE = [
    "WORLD_SIZE=1",
    "WORLD_SIZE=1 RANK=0 MASTER_ADDR=127.0.0.1 PET_NNODES=1 PET_NODE_RANK=0",
    "WORLD_SIZE= RANK=",
    "RANK=8",
    "MASTER_ADDR=127.0.0.1 MASTER_PORT=1",
    "PMI_RANK=0 PMI_SIZE=1",
    "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_ARRAY_TASK_ID=3",
    "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 PMI_RANK=0 PMI_SIZE=4",
    "PBS_NODENUM=0 PBS_TASKNUM=1 PBS_NP=8 LSB_DJOB_NUMPROC=8 LSB_JOBINDEX=2 FLUX_URI=local",
    "AWS_BATCH_JOB_ARRAY_INDEX=3 JOB_COMPLETION_INDEX=3 NUM_PROCESSES=8",
    'SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1',
    "TF_CONFIG={}",
    tf_config("ps"),
]


def outcomes(site, cases):
    """What `init` does under each of these sets of variables, in a process for each."""
    site.script(OWN_FILES, 'attempt("size", lambda: init(timeout=5).size)')
    for case in cases:
        rank = site.start_rank(0, {}, env=variables(case))
        assert rank.wait() == 0, rank.output()
        yield case, rank["size"], rank.output()


def test_peers_that_cannot_be_found_are_an_error_that_says_what_to_set(site):
    for case, outcome, _ in outcomes(site, REFUSED):
        assert outcome.error == "ValueError", case
        assert REFUSED[case] in outcome.text, case
        assert "RINGWAY_SIZE=1" in outcome.text, case
    ((_, outcome, _),) = outcomes(site, ["WORLD_SIZE=2 RANK=0 MASTER_ADDR=::1 MASTER_PORT=http"])
    assert "MASTER_PORT='http' is not valid" in outcome.text


def test_a_lone_process_and_one_that_asks_for_it_are_worlds_of_one(site):
    asking = [f"{case} RINGWAY_SIZE=1" for case in REFUSED]
    for case, outcome, output in outcomes(site, ALONE + asking):
        assert (outcome.value, output) == (1, ""), (case, outcome.text)


def test_the_first_process_of_a_launcher_that_gives_no_size_says_that_it_is_alone(site):
    for case, outcome, output in outcomes(site, ["PMIX_RANK=0", "PALS_RANKID=0 PALS_LOCAL_SIZE=1"]):
        assert outcome.value == 1, case
        assert "this process is a world of one" in output


@pytest.mark.parametrize("second", SECOND_OF_TWO)
def test_an_address_is_all_that_these_launchers_need(site, second):
    site.script("if rank: " + OWN_FILES, WORK, ATTEMPT)
    ranks = [site.rank(0, 2), site.rank(1, None, env=variables(second))]
    assert [rank["work"].value for rank in ranks] == [[0, 2, 0, 2], [1, 2, 1, 2]]


@pytest.mark.parametrize(
    "given",
    [
        "PALS_RANKID={n} PMIX_RANK={n} RANK={n}",
        "PMI_RANK={n} PMI_SIZE=2 MPI_LOCALNRANKS=1 RANK={n}",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK={n}",
        "NODE_RANK=0 LOCAL_RANK={n}",
    ],
)
def test_pytorchs_variables_beside_a_launchers(site, given):
    site.script(OWN_FILES, WORK, ATTEMPT)
    shared = f" WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={site.port}"
    ranks = [site.start_rank(n, {}, env=variables(given.format(n=n) + shared)) for n in range(2)]
    assert [rank["work"].value for rank in ranks] == [[0, 2, 0, 2], [1, 2, 1, 2]]


SAY_SUM = "import os, ringway; os.write(1, b'%d ' % ringway.init().allreduce(1))"


def test_a_launcher_inside_ringway_run_numbers_its_own_ranks(site):
    inner = "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=$RINGWAY_JOB"
    for given in (f"{inner} OMPI_COMM_WORLD_RANK", "WORLD_SIZE=3 RANK"):
        script = f'for n in 0 1 2; do {given}=$n {sys.executable} -c "{SAY_SUM}" & done; wait'
        result = site.ringway("run", "-n", "1", "--no-tag", "--", "sh", "-c", script)
        assert result.stdout.split() == ["3"] * 3, result.stderr


def test_the_ranks_of_an_inner_launcher_divide_its_gpus(site):
    site.script("os.environ['RINGWAY_RANK'] = '0'", 'note("gpus", init().gpus)')
    outer = {"job": "outer", "size": 1, "gpus": "0,1"}
    ranks = [site.start_rank(n, outer, env=kubeflow(n, 2, "::1", site.port)) for n in range(2)]
    assert [rank["gpus"].value for rank in ranks] == [[0], [1]]


def test_a_rank_of_ringway_run_may_ask_to_be_alone(site):
    command = ["env", "RINGWAY_SIZE=1", sys.executable, "-c", SAY_SUM]
    result = site.ringway("run", "-n", "2", "--no-tag", "--", *command)
    assert result.stdout.split() == ["1", "1"], result.stderr


def test_jobs_that_a_pod_starts_are_its_own(site):
    body = f"""
        import subprocess
        from tests.support.queue import own_queue
        from pathlib import Path
        program = [sys.executable, "-c", {SAY_SUM!r}]
        note("spawn", ringway.spawn(lambda world: world.allreduce(1), 3))
        run = [sys.executable, "-m", "ringway", "run", "-n", "2", "--no-tag", "--", *program]
        note("run", subprocess.check_output(run, text=True).split())
        with own_queue(Path("queue").absolute()) as queue:
            queue.wait(queue.submit(["sh", "-c", '"$@" > submitted', "sh", *program]), timeout=30)
    """
    env = kubeflow(1, 2, "127.0.0.1", free_port()) | variables("PMI_RANK=5 PMI_SIZE=8")
    env["PYTHONPATH"] = str(ROOT)
    result = site.call([sys.executable, site.script(body)], env=env)
    assert (result.returncode, result.stderr) == (0, "")
    rank = site.launched(0)
    assert (rank["spawn"].value, rank["run"].value) == ([3, 3, 3], ["2", "2"])
    assert (site.folder / "submitted").read_text() == "1 "
