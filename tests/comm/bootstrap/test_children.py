"""A rank's children do not join the job, harm it, or hide their parent's death."""

import os
import signal
from importlib.util import find_spec

import pytest

from tests.support.faults import assert_prompt
from tests.support.faults import runner as runner


@pytest.mark.forked_ranks
def test_a_forked_child_cannot_use_its_parents_groups(runner):
    body = """
        import gc
        world = init()
        request = world.irecv(x := np.zeros(1), 1 - rank)
        if os.fork() == 0:
            attempt("allreduce", world.allreduce, np.ones(1))
            attempt("send", world.send, np.ones(1), 0)
            attempt("wait", request.wait)
            attempt("close", world.close)
            note("own world", [init().size, init().allreduce(5)])
            del world, request
            gc.collect()
            sys.exit()
        note("child", os.wait()[1])
        world.send(np.full(1, 7.0), 1 - rank)
        request.wait()
        note("parent", world.allreduce(x).tolist())
    """
    for rank in runner.finish(2, body):
        for name in ("allreduce", "send", "wait", "close"):
            assert "forked from a rank" in rank[name].text, name
        assert rank["own world"].value == [1, 5]
        assert (rank["child"].value, rank["parent"].value, rank.output()) == (0, [14], "")


@pytest.mark.forked_ranks
def test_children_may_end_in_any_way_while_calls_are_under_way(runner):
    body = """
        world = init()
        for ending in ["sys.exit()", "1 / 0", "os._exit(0)", "os.kill(os.getpid(), 9)"] * 2:
            request = world.iallreduce(np.ones(BIG))
            if os.fork() == 0:
                exec(ending)
            assert (request.wait() == 2).all()
            os.wait()
        note("sum", world.allreduce(1))
    """
    for rank in runner.finish(2, body):
        assert rank["sum"].value == 2
        assert rank.output().count("Traceback") == rank.output().count("ZeroDivisionError") == 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_worlds_of_one_before_and_after_init(runner, method):
    body = f"""
        import multiprocessing
        def work(name):
            note(name, [init().size, init().allreduce(5)])
        def run(name):
            worker = multiprocessing.get_context({method!r}).Process(target=work, args=[name])
            worker.start()
            worker.join()
        if __name__ == "__main__":
            rank and run("before")
            world = init()
            rank and run("after")
            note("sum", world.allreduce(1))
    """
    _, rank = runner.finish(2, body)
    assert (rank["before"].value, rank["after"].value, rank["sum"].value) == ([1, 5], [1, 5], 2)
    assert rank.output().count("this process is a world of one") == 1
    assert "Traceback" not in rank.output()


def test_a_program_that_a_rank_runs_is_a_world_of_one(runner):
    body = """
        import subprocess
        world = init()
        program = [sys.executable, "-c", "import ringway; print(ringway.init().size)"]
        note("child", subprocess.check_output(program, text=True))
        note("sum", world.allreduce(1))
    """
    for rank in runner.finish(2, body):
        assert (rank["child"].value, rank["sum"].value) == ("1\n", 2)


@pytest.mark.forked_ranks
@pytest.mark.parametrize(
    ("child", "ending"),
    [
        ("os.fork() or time.sleep(600)", "die()"),
        ("subprocess.Popen(['sleep', '600'], close_fds=False)", "die()"),
        ("multiprocessing.Process(target=time.sleep, args=[600]).start()", "1 / 0"),
    ],
)
def test_a_child_does_not_hide_its_parents_end(runner, child, ending):
    body = f"""
        world = init()
        if rank == 1:
            import multiprocessing, psutil, subprocess
            {child}
            note("children", [child.pid for child in psutil.Process().children()])
            note("end")
            {ending}
        attempt("barrier", world.barrier)
    """
    rank, parent = runner.ranks(2, body, heartbeat_timeout=600)
    barrier = rank["barrier"]
    for pid in parent["children"].value:
        os.kill(pid, signal.SIGKILL)
    assert (barrier.error, barrier.ranks) == ("RankFailedError", [1])
    assert_prompt("parent", barrier.at - parent["end"].at, 0.5)


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_dataloader(runner):
    body = """
        import torch
        from torch.utils.data import DataLoader, Dataset

        class Sizes(Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return float(index * init().size)

        world = init()
        workers = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        loader = DataLoader(Sizes(), batch_size=2, **workers)
        for epoch in range(2):
            note(f"epoch {epoch}", sum(world.allreduce(batch).sum().item() for batch in loader))
        if rank == 1:
            die()
        attempt("barrier", world.barrier)
    """
    rank, victim = runner.ranks(2, body, heartbeat_timeout=600)
    assert rank.wait() == 0
    assert rank["epoch 0"].value == rank["epoch 1"].value == 2 * sum(range(8))
    assert rank["barrier"].ranks == [1]
    assert_prompt("DataLoader", rank["barrier"].at - victim["end"].at, 0.5)
