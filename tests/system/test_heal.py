"""`agree` and `heal` on one host, with real deaths."""

import signal

import pytest

from tests.support.faults import assert_prompt
from tests.support.faults import runner as runner
from tests.support.launcher import wait_until

pytestmark = pytest.mark.forked_ranks


def test_agree_gives_the_and_of_the_flags(runner):
    ranks = runner.finish(
        3,
        """
        world = init()
        flags = [True, rank != 1, np.int64(rank), "yes", [], np.True_]
        note("answers", [world.agree(flag) for flag in flags])
        note("facts", [world.replacements_waiting, world.joined])
        """,
    )
    for rank in ranks:
        assert rank["answers"].value == [True, False, False, True, False, True]
        assert rank["facts"].value == [0, []]


@pytest.mark.parametrize("size", [1, 3])
def test_healing_works_when_nobody_has_died(runner, size):
    ranks = runner.finish(
        size,
        """
        world = first = init()
        for step in range(30):
            # The first rank to finish this and heal must not make it fail on the others.
            assert world.allreduce(np.ones(BIG // 8))[-1] == world.size
            old, world = world, world.heal()
        assert init() is world and old.heal() is world
        note("members", world.members)
        attempt("old", first.barrier)
        attempt("old agree", old.agree, True)
        """,
    )
    for rank in ranks:
        assert rank["members"].value == list(range(size))
        assert (rank["old"].error, rank["old agree"].error) == ("ValueError", "ValueError")


@pytest.mark.parametrize("victims", [[0], [2], [0, 1], [0, 1, 3]], ids=str)
def test_survivors_get_the_same_error_and_go_on(runner, victims):
    ranks = runner.ranks(
        4,
        f"""
        world = init()
        assert world.agree(True)
        file_barrier("agreed")
        if rank in {victims}:
            die()
        attempt("agree", world.agree, True)
        world = world.heal()
        note("world", [world.rank, world.members, world.allreduce(rank), world.agree(True)])
        """,
    )
    members = [number for number in range(4) if number not in victims]
    errors = set()
    for place, number in enumerate(members):
        rank = ranks[number]
        assert rank.wait() == 0, rank.output()
        assert rank["world"].value == [place, members, sum(members), True]
        errors.add((rank["agree"].error, tuple(rank["agree"].ranks)))
    assert errors == {("RankFailedError", tuple(victims))}
    died = max(ranks[number]["end"].at for number in victims)
    assert_prompt("recovery", ranks[members[0]]["world"].at - died, 0.1)


def test_healing_without_a_vote_makes_agree_raise_everywhere(runner):
    ranks = runner.finish(
        3,
        """
        world = init()
        if rank != 1:
            attempt("agree", world.agree, True)
        note("members", world.heal().members)
        """,
    )
    for rank in (ranks[0], ranks[2]):
        assert (rank["agree"].error, rank["agree"].ranks) == ("RankFailedError", [1])
        assert "called heal() without voting" in rank["agree"].text
    assert [rank["members"].value for rank in ranks] == [[0, 1, 2]] * 3


def test_agree_works_on_a_revoked_group(runner):
    ranks = runner.finish(
        3,
        """
        world = init()
        if rank != 2:  # Rank 2 skips the call, as if its own work had raised.
            attempt("sum", world.allreduce, np.ones(4))
        note("answers", [world.agree(rank != 2), world.agree(True)])
        world = world.heal()
        note("sum after", world.allreduce(1))
        """,
    )
    assert [rank["sum"].error for rank in ranks[:2]] == ["MismatchError"] * 2
    assert [rank["answers"].value for rank in ranks] == [[False, True]] * 3
    assert [rank["sum after"].value for rank in ranks] == [3] * 3


@pytest.mark.parametrize("afterwards", ["computes", "exits"])
def test_a_decision_that_one_survivor_holds_reaches_all(runner, afterwards):
    """Rank 2 dies after its vote has reached rank 0, and before it has reached rank 1."""
    ranks = runner.ranks(
        3,
        f"""
        from ringway._engine import native
        from ringway.comm.internal_calls import InternalCalls, Purpose

        class Calls(InternalCalls):
            @native
            def allreduce(self, x, op, purpose): ...

        world = init()
        pair = world.split(0 if rank < 2 else None)
        if rank == 1:
            # This rank votes and ignores the result, as if that had been lost.
            Calls(world._handle).allreduce(np.zeros(1, np.int64), "sum", Purpose.AGREE)
            file_barrier("voted")
            wait_for_file("dead")
        attempt("agree", world.agree, True)
        file_barrier("voted")
        if rank == 2:
            die()
        if {afterwards == "computes"}:
            pair.barrier()  # rank 0 answers from here, with no call on the world
        """,
    )
    ranks[2].wait()
    if afterwards == "exits":
        assert ranks[0].wait() == 0
    runner.touch("dead")
    for rank in ranks[:2]:
        assert rank.wait() == 0, rank.output()
        assert (rank["agree"].value, rank["agree"].error) == (True, None)


def test_subgroups_without_the_dead_rank_keep_working_and_others_heal(runner):
    ranks = runner.ranks(
        4,
        """
        world = init()
        half = world.split(rank // 2, key=-rank)
        backwards = world.split(0, key=-rank)
        world.agree(True)
        file_barrier("agreed")
        if rank == 3:
            die()
        world = world.heal()
        if rank == 2:
            attempt("broken", half.barrier)
            half = half.heal()
        backwards = backwards.heal()
        note("after", [half.members, half.allreduce(rank), backwards.members, backwards.agree(1)])
        assert init() is world
        """,
    )
    assert [rank.wait() for rank in ranks[:3]] == [0] * 3, [rank.output() for rank in ranks]
    assert ranks[0]["after"].value == [[1, 0], 1, [2, 1, 0], True]
    assert ranks[2]["after"].value == [[2], 2, [2, 1, 0], True]
    assert ranks[2]["broken"].error == "RankFailedError"


def test_nothing_of_the_old_epoch_reaches_the_new_group(runner):
    ranks = runner.ranks(
        3,
        """
        world = init()
        if rank == 0:
            world.send(np.array([1]), 1, tag=5)
            world.send_object("old", 1)
            world.ibroadcast(np.array([1]))
        file_barrier("sent")
        if rank == 2:
            die()
        world = world.heal()
        x = np.array([2 if rank == 0 else 0])
        if rank == 0:
            world.send(x, 1, tag=5)
            world.send_object("new", 1)
        else:
            world.recv(x, tag=5)
            note("messages", [int(x[0]), world.recv_object()])
        note("broadcast", world.broadcast(x + 1).tolist())
        """,
    )
    assert [rank.wait() for rank in ranks[:2]] == [0, 0], [rank.output() for rank in ranks]
    assert ranks[1]["messages"].value == [2, "new"]
    assert ranks[1]["broadcast"].value == [3]


def test_heal_does_not_wait_for_a_rank_that_has_closed_the_group_or_exited(runner):
    ranks = runner.finish(
        4,
        """
        world = init()
        if rank == 0:
            world.close()
            wait_for_file("healed")
        elif rank != 3:
            note("members", world.heal().members)
            touch("healed")
        """,
    )
    assert [rank["members"].value for rank in ranks[1:3]] == [[1, 2]] * 2


def test_a_frozen_rank_is_dropped_and_evicted_when_it_wakes(runner):
    ranks = runner.ranks(
        2,
        """
        world = init()
        file_barrier("joined")
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        attempt("agree", world.agree, True)
        attempt("heal", lambda: world.heal().members)
        """,
        heartbeat_timeout=1,
    )
    assert ranks[1]["heal"].value == [1]  # alone, since the other is fenced and needs no vote
    assert "froze" in ranks[1]["agree"].text
    ranks[0].process.send_signal(signal.SIGCONT)
    assert (ranks[0]["agree"].error, ranks[0]["heal"].error) == ("EvictedError", "EvictedError")


def test_nobody_waits_for_a_rank_that_takes_itself_for_evicted(runner):
    """This happens if a rank is reported silent by an accuser that the others do not believe."""
    ranks = runner.ranks(
        3,
        """
        from ringway.comm import error_messages

        world = init()
        file_barrier("joined")
        if rank == 2:
            error_messages.evict(world._job)
            wait_for_file("stop")
        attempt("agree", world.agree, True)
        attempt("heal", lambda: world.heal().members)
        """,
    )
    assert [rank["heal"].value for rank in ranks[:2]] == [[0, 1]] * 2
    assert "rank 2 was silent" in ranks[0]["agree"].text
    runner.touch("stop")
    assert (ranks[2]["agree"].error, ranks[2]["heal"].error) == ("EvictedError", "EvictedError")


def test_a_timeout_in_agree_is_the_same_error_on_the_late_rank(runner):
    ranks = runner.finish(
        3,
        """
        world = init()
        world._handle.timeout = 0.3
        if rank == 1:
            wait_for_file("late")
        attempt("agree", world.agree, True)
        touch("late")
        world._handle.timeout = float("inf")
        note("members", world.heal().members)
        """,
    )
    for rank in ranks:
        assert rank["agree"].error == "DeadlineError"
        assert rank["agree"].text == ranks[0]["agree"].text
        assert "timed out waiting for rank" in rank["agree"].text
        assert rank["members"].value == [0, 1, 2]


def test_a_long_heal_names_the_absent_rank_and_can_be_interrupted_and_resumed(runner):
    ranks = runner.ranks(
        3,
        """
        world = init()
        if rank == 2:
            wait_for_file("go")
        if rank == 1:
            warnings.showwarning = lambda text, *_: note("warning", str(text))
            attempt("first", world.heal)
        note("members", world.heal().members)
        """,
        warn_after=0.5,
    )
    wait_until(lambda: "for rank 2 in heal() on the world group" in ranks[1]["warning"].value)
    ranks[1].process.send_signal(signal.SIGINT)
    assert ranks[1]["first"].error == "KeyboardInterrupt"
    runner.touch("go")
    assert [rank["members"].value for rank in ranks] == [[0, 1, 2]] * 3


def test_threads_heal_together_and_old_groups_are_forgotten(runner):
    ranks = runner.finish(
        2,
        """
        import gc
        from concurrent.futures import ThreadPoolExecutor

        world = init()
        with ThreadPoolExecutor() as pool:
            if rank == 1:
                wait_for_file("healing")
            calls = [pool.submit(world.heal) for _ in range(2)]
            time.sleep(0.1)
            touch("healing")
            note("same", calls[0].result() is calls[1].result())
        del calls
        for _ in range(20):
            world = init().heal()
            with world.split(0) as part:
                part.agree(True)
        gc.collect()
        note("groups", sum(type(one) is ringway.Group for one in gc.get_objects()))
        """,
    )
    for rank in ranks:
        assert rank["same"].value
        assert rank["groups"].value <= 5


def test_threads_that_enter_heal_at_the_same_moment_all_get_the_new_group(runner):
    ranks = runner.finish(
        2,
        """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor

        def heal(world):
            together.wait()
            return world.heal()

        world, together = init(), threading.Barrier(4)
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            for _ in range(150):
                (world,) = set(pool.map(heal, [world] * 4))
        note("sum", int(world.allreduce(1)))
        """,
    )
    assert [rank["sum"].value for rank in ranks] == [2, 2]


@pytest.mark.parametrize("log", ["debug", None])
def test_the_debug_log_has_a_line_for_each_change_of_membership(runner, log):
    survivor, frozen = runner.ranks(
        2,
        """
        world = init()
        file_barrier("joined")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        attempt("agree", world.agree, True)
        attempt("heal", world.heal)
        """,
        heartbeat_timeout=1,
        log=log,
    )
    assert survivor.wait() == 0
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.wait() == 0
    output = survivor.output() + frozen.output()
    lines = [
        "rank 0 lost peer 1: DEAD, froze",
        "rank 0 decided Failed(peers=(1,)",
        "rank 0 healed the world group to peers (0,)",
        "rank 1 is evicted",
    ]
    assert [line for line in lines if line in output] == (lines if log else []), output
