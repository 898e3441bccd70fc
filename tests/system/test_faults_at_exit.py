"""Mistakes that show only when a rank closes its group, and must still fail the job."""

import pytest

from tests.support.faults import runner as runner

pytestmark = pytest.mark.forked_ranks

OMITTED = "exited, or closed the group, without calling it"


def failures(ranks):
    return [rank.output() for rank in ranks if rank.wait() != 0]


@pytest.mark.parametrize("late", [None, 0, 1])
@pytest.mark.parametrize(
    ("caller", "call"), [(0, "broadcast(np.ones(4))"), (1, "reduce(np.ones(4))")]
)
def test_a_last_call_that_only_sends_needs_the_others_too(runner, caller, call, late):
    body = f"""
        world = init()
        world.barrier()
        time.sleep(0.3 * (rank == {late}))
        if rank == {caller}:
            world.{call}
    """
    outputs = failures(runner.ranks(2, body))
    assert outputs
    for output in outputs:
        assert f"rank {1 - caller} exited, or closed the group" in output
        assert f"{call.partition('(')[0]}(float64[4], root=0" in output


def test_a_rank_finds_the_call_that_it_omitted_after_the_caller_has_gone(runner):
    body = """
        world = init()
        world.barrier()
        world.broadcast(np.ones(4)) if rank == 0 else wait_for_file("gone")
    """
    root, other = runner.ranks(2, body)
    root.wait()
    runner.touch("gone")
    assert other.wait() == 1
    assert "ranks disagree on collective 1 of the world group" in other.output()
    assert f"rank 0 called broadcast(float64[4], root=0)\n  rank 1 {OMITTED}" in other.output()


def test_a_late_rank_finds_a_refusal_though_the_later_calls_match(runner):
    body = """
        world = init()
        if rank == 0:
            attempt("refused", world.broadcast, np.ones(4), root=7)
        else:
            wait_for_file("gone")
            world.broadcast(np.ones(4), root=1)
        world.broadcast(np.ones(4), root=0)
    """
    early, late = runner.ranks(2, body)
    early.wait()
    runner.touch("gone")
    assert late.wait() == 1
    assert "rank 0 made a call that raised an error before it began" in late.output()


@pytest.mark.parametrize(
    ("calls", "shown"),
    [
        ("rank or world.iallreduce(np.ones(4))", "cannot finish allreduce(float64[4]"),
        (
            "world.send(np.ones(4), 0) if rank else world.irecv(np.ones(4, int)); world.barrier()",
            "has dtype float64, but the buffer has dtype int64",
        ),
    ],
)
def test_a_mistaken_call_fails_the_rank_though_nobody_waits_for_it(runner, calls, shown):
    mistaken, other = runner.ranks(2, "world = init()", calls)
    assert (mistaken.wait(), other.wait()) == (1, 0)
    assert shown in mistaken.output()


def test_a_mistaken_call_that_was_waited_for_is_not_raised_again(runner):
    body = """
        world = init()
        request = world.irecv(np.ones(4, int))
        world.send(np.ones(4), 1 - rank)
        world.barrier()
        world.ibarrier().wait()
        attempt("wait", request.wait)
    """
    for rank in runner.finish(2, body):
        assert (rank["wait"].error, rank.output()) == ("MessageMismatchError", "")


def test_healing_after_different_numbers_of_calls_is_no_failure(runner):
    body = """
        world = init()
        if rank == 0:
            world.broadcast(np.ones(4))
            world.ibarrier()
        file_barrier("called")
        note("sum", world.heal().allreduce(1))
    """
    assert [rank["sum"].value for rank in runner.finish(2, body)] == [2, 2]


@pytest.mark.parametrize("carry_on", ["world.heal()", "attempt('lost', world.barrier)"])
def test_a_rank_that_the_program_went_on_without_has_omitted_no_call(runner, carry_on):
    body = f"""
        world = init()
        everyone = world.split(0)
        if rank == 0:
            everyone.broadcast(np.ones(4))
            file_barrier("sent")
            {carry_on}
        else:
            file_barrier("sent")
    """
    survivor, _ = runner.ranks(2, body)
    assert survivor.wait() == 0, survivor.output()


def test_a_daemon_thread_may_be_unpickling_at_exit(runner):
    body = """
        import threading

        class Slow:
            def __reduce__(self):
                return time.sleep, (0.001,)

        class Lingers:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        world, lingers = init(), Lingers()
        world.send_object([Slow() for _ in range(20_000)], rank)
        threading.Thread(target=world.recv_object, daemon=True).start()
        time.sleep(0.1)
    """
    assert not failures(runner.ranks(1, body))
