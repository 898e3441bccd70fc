"""Whole programs, from `import torch` to exit, under each way of starting them."""

import re
import sys

import pytest

from tests import ROOT
from tests.support.launcher import Lab
from tests.support.rendezvous import free_port

pytestmark = [pytest.mark.slow, pytest.mark.torch]

EXAMPLES = ROOT / "examples"

PROGRAM = """
    import torch
    import torch.distributed as dist

    def main(rank):
        assert "ringway._engine" not in sys.modules  # registering loads nothing
        dist.init_process_group("ringway", rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(1))
        print(f"sum {x.item()}\\n", end="")
        dist.irecv(torch.ones(1), 1 - rank).get_future()  # still waiting at exit

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2) if "spawn" in sys.argv else main(rank)
"""


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path, timeout=120) as lab:  # each of these processes imports torch
        yield lab


@pytest.mark.parametrize("launcher", ["ringway", "torchrun", "spawn"])
def test_a_program_needs_only_the_name(lab, launcher):
    port = str(free_port())
    script = lab.script(PROGRAM)
    if launcher == "ringway":
        done = lab.ringway("run", "-n", "2", script)
    elif launcher == "torchrun":
        where = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
        done = lab.call([*torchrun, *where, script])
    else:
        env = {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        done = lab.call([sys.executable, script, "spawn"], env=env)
    assert (done.returncode, done.stdout.count("sum 2.0")) == (0, 2), done.stderr


@pytest.mark.parametrize("launcher", ["ringway", "spawn"])
def test_a_mismatch_that_shows_only_when_the_group_is_destroyed_fails_the_job(lab, launcher):
    script = lab.script("""
        import torch
        import torch.distributed as dist

        def main(rank):
            for turn, root in enumerate((rank, 0)):
                store = f"file://{os.getcwd()}/store{turn}"
                dist.init_process_group("ringway", store, rank=rank, world_size=2)
                dist.barrier()
                dist.broadcast(torch.ones(1), root)
                dist.destroy_process_group()
            print("started again\\n", end="")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2) if "spawn" in sys.argv else main(rank)
    """)
    if launcher == "ringway":
        done = lab.ringway("run", "-n", "2", script)
    else:
        done = lab.call([sys.executable, script, "spawn"], env={"RANK": "0"})
    assert done.returncode == 1
    assert "started again" in done.stdout
    assert "rank 1 called broadcast(float32[1], root=1)" in done.stderr


def test_the_launcher_chooses_a_free_port_unless_given_one(lab):
    show = """
        import socket
        socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
        print(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    """
    address, port = lab.run(1, show, "--no-tag").stdout.split()
    assert address == "127.0.0.1"
    given = {"MASTER_ADDR": "localhost", "MASTER_PORT": port}
    assert lab.run(1, show, "--no-tag", env=given).stdout.split() == ["localhost", port]


def example(lab, name, ranks):
    done = lab.ringway("run", "-n", str(ranks), "--no-tag", EXAMPLES / name, "--steps", "12")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[0]


def test_the_transformer_learns(lab):
    (loss,) = re.findall(r"loss: ([\d.]+)", example(lab, "ddp_transformer.py", 2))
    assert float(loss) < 5  # guessing gives ln 256, or 5.5


def test_split_layers_decode_what_whole_ones_do(lab):
    assert example(lab, "tensor_parallel.py", 2) == example(lab, "tensor_parallel.py", 1)
