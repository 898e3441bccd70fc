"""Ranks that are killed, crash, raise or exit."""

import pytest

from tests.support.faults import assert_prompt, summary
from tests.support.faults import runner as runner

pytestmark = pytest.mark.forked_ranks

ENDINGS = {
    "killed": ("die()", "rank 1 died"),
    "crashes": ("import ctypes; ctypes.string_at(0)", "rank 1 died"),
    "raises": ("1 / 0", "rank 1 raised ZeroDivisionError: division by zero"),
    "exits": ("sys.exit(0)", "rank 1 exited"),
    "exits with 3": ("sys.exit(3)", "rank 1 exited"),
    "exits at once": ("os._exit(0)", "rank 1 died"),
}
NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
WAITS = {
    "barrier": "g.barrier()",
    "large allreduce": "g.allreduce(np.ones(BIG))",
    "broadcast": "g.broadcast(np.ones(4), root=1)",
    "recv": "g.recv(np.ones(4), 1)",
    "large send": "g.send(np.ones(BIG), 1)",
    "recv_object": "g.recv_object(1)",
    "request": "g.iallreduce(np.ones(4)).wait()",
    "split": "g.split(0)",
}


@pytest.mark.parametrize("how", ENDINGS)
def test_every_wait_for_the_rank_names_it(runner, how):
    ending, shown = ENDINGS[how]
    body = f"""
        world = init()
        groups = {{name: world.split(0) for name in WAITS}}
        if rank == 1:
            wait_for_file("go")
            time.sleep(0.1)
            note("end")
            {ending}
        threads = [
            threading.Thread(target=attempt, args=(name, eval, call, {{**globals(), "g": g}}))
            for (name, call), g in zip(WAITS.items(), groups.values())
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        attempt("later", world.barrier)
    """
    first, victim, last = runner.ranks(3, NO_CORE, f"WAITS = {WAITS}", body)
    for rank in (first, last):
        for name in WAITS:
            rank[f"before {name}"]
    runner.touch("go")
    for rank in (first, last):
        for name in [*WAITS, "later"]:
            assert (rank[name].error, rank[name].ranks) == ("RankFailedError", [1]), name
            assert rank[name].text.startswith(shown)
        assert_prompt(how, max(rank[name].at for name in WAITS) - victim["end"].at, 0.5)
        assert (rank.wait(), rank.output()) == (0, "")


@pytest.mark.parametrize("how", ["killed", "raises", "exits"])
def test_a_receive_from_any_rank_ends_with_the_last_sender(runner, how):
    body = f"""
        world = init()
        if rank == 1:
            {ENDINGS[how][0]}
        attempt("recv", world.recv, np.ones(1))
    """
    outcome = runner.ranks(2, body)[0]["recv"]
    assert (outcome.error, outcome.ranks) == ("RankFailedError", [1])


@pytest.mark.parametrize(("victim", "count"), [(0, 1), (1, 1 << 20), (2, 20_000)])
def test_a_death_during_calls_gives_no_wrong_sum(runner, victim, count):
    body = f"""
        world = init()
        def work():
            for step in range(10**9):
                assert (world.allreduce(np.full({count}, step + rank)) == 3 * step + 3).all()
                if step == 5:
                    note("running")
        attempt("work", work)
    """
    ranks = runner.ranks(3, body)
    ranks[victim]["running"]
    ranks.pop(victim).process.kill()
    for rank in ranks:
        assert (rank["work"].error, rank["work"].ranks) == ("RankFailedError", [victim])


def test_what_a_rank_sent_before_it_finished_still_arrives(runner):
    body = """
        world = init()
        if rank == 1:
            world.send(np.arange(3), 0)
            world.send_object("bye", 0)
            world.broadcast(np.arange(5), root=1)
        else:
            wait_for_file("go")
            world.recv(x := np.zeros(3, int), 1)
            word, y = world.recv_object(1), world.broadcast(np.zeros(5, int), root=1)
            note("got", [x.tolist(), word, y.tolist()])
    """
    late, early = runner.ranks(2, body)
    assert early.wait() == 0
    runner.touch("go")
    assert late["got"].value == [[0, 1, 2], "bye", [0, 1, 2, 3, 4]]
    assert (late.wait(), late.output()) == (0, "")


def test_groups_without_the_rank_go_on_and_others_use_their_own_numbers(runner):
    body = """
        world = init()
        backwards, rest = world.split(0, -rank), world.split(rank == 2)
        file_barrier("split")
        if rank == 2:
            die()
        attempt("backwards", backwards.barrier)
        attempt("rest", rest.allreduce, 1)
    """
    for rank in runner.ranks(3, body)[:2]:
        assert rank["backwards"].ranks == [0]
        assert rank["backwards"].text.startswith("rank 0 (world rank 2) died")
        assert rank["rest"].value == 2


def test_a_rank_that_raises_fails_though_a_thread_keeps_it_alive(runner):
    body = """
        world = init()
        if rank == 1:
            threading.Thread(target=wait_for_file, args=["never"]).start()
            1 / 0
        attempt("barrier", world.barrier)
    """
    assert "rank 1 raised ZeroDivisionError" in runner.ranks(2, body)[0]["barrier"].text


def test_an_exception_leaves_a_with_block_though_a_call_is_under_way(runner):
    body = """
        world = init(timeout=20)
        with world.split(0) as group:
            file_barrier("split")
            if rank == 1:
                group.iallreduce(1)
                note("end")
                1 / 0
            attempt("barrier", world.barrier)
    """
    rank, raiser = runner.ranks(2, body)
    assert "rank 1 raised ZeroDivisionError" in rank["barrier"].text
    assert_prompt("with", rank["barrier"].at - raiser["end"].at, 0.5)


def test_closing_does_not_wait_for_a_rank_that_has_left(runner):
    body = """
        world = init()
        if rank == 0:
            world.broadcast(np.ones(1))
            touch("sent")
            wait_for_file("gone")
            attempt("close", world.close)
        wait_for_file("sent")
    """
    sender, leaver = runner.ranks(2, body)
    leaver.wait()
    runner.touch("gone")
    assert sender["close"].at - sender["close"].began < 2  # a rank that is still there gets 3 s


def test_an_exception_that_a_test_runner_survived_is_no_failure(runner):
    body = """
        world = init()
        def run():
            try:
                1 / 0
            except ZeroDivisionError:
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        run()
        if rank == 0:
            attempt("barrier", world.barrier)
    """
    assert runner.finish(2, body)[0]["barrier"].text.startswith("rank 1 exited")


@pytest.mark.parametrize(
    ("how", "code", "shown"),
    [
        ("killed", 137, "rank 1 was killed"),
        ("raises", 1, "[1] ZeroDivisionError"),
        ("exits", 1, "rank 1 had exited early"),
        ("exits with 3", 3, "rank 1 exited with code 3"),
    ],
)
def test_the_launcher_shows_the_first_cause_last(runner, how, code, shown):
    body = f"""
        import atexit
        atexit.register(time.sleep, 0.3 * (rank == 1))  # The other ranks end first.
        world = init()
        if rank == 1:
            {ENDINGS[how][0]}
        world.barrier()
    """
    result = runner.launch(3, body)
    assert result.returncode == code
    assert shown in summary(result)
    assert result.stderr.count("ringway.RankFailedError: rank 1 ") >= 2


def test_a_harmless_timeout_does_not_shift_the_blame(runner):
    body = """
        import atexit
        atexit.register(time.sleep, 0.3 * (rank == 0))
        world = init()
        if rank == 0:
            attempt("poll", world.irecv(np.ones(1), 1).wait, 0.01)
            1 / 0
        world.barrier()
    """
    assert "the job failed: rank 0 exited with code 1." in summary(runner.launch(2, body))
    assert runner.launched(0)["poll"].error == "DeadlineError"
