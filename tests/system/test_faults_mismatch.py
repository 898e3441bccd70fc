"""Ranks that make different calls, or whose call is refused."""

import itertools
from typing import NamedTuple

import pytest

from tests.support.faults import RankRunner, assert_prompt, summary
from tests.support.faults import runner as runner

pytestmark = [pytest.mark.slow, pytest.mark.forked_ranks]

REDUCING = ["allreduce", "reduce", "scan", "reduce_scatter"]
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
COLLECTIVES = sorted({*REDUCING, *ROOTED, "allgather", "alltoall", "barrier"})
SMALL, LARGE = 6, 600_000  # on either side of every limit at which the algorithm changes


class Call(NamedTuple):
    name: str
    count: int = SMALL
    dtype: str = "float32"
    op: str = "sum"
    root: int = 0

    def __str__(self):
        out = "out=" if self.name == "scatter" else ""
        words = [f"{out}{self.dtype}[{self.count}]"] * (self.name != "barrier")
        words += [f"root={self.root}"] * (self.name in ROOTED)
        words += [f'op="{self.op}"'] * (self.name in REDUCING)
        return f"{self.name}({', '.join(words)})"

    def needs(self, rank, size):
        """The ranks on whose data this rank's result depends."""
        if self.name in ("broadcast", "scatter"):
            return [self.root]
        if self.name in ("reduce", "gather") and rank != self.root:
            return []
        return range(rank + 1 if self.name == "scan" else size)


def differences():
    for one, other in itertools.combinations(COLLECTIVES, 2):
        yield Call(one), Call(other)
    for count in (SMALL, LARGE):
        changes = {"name": "gather", "count": count + 6, "dtype": "int32", "op": "max", "root": 1}
        base = Call("reduce", count)
        for pair in itertools.combinations(changes, 2):
            yield base, base._replace(**{field: changes[field] for field in pair})
        for name, field in itertools.product(COLLECTIVES, ["count", "dtype", "op", "root"]):
            base = Call(name, count)
            if str(base) != str(changed := base._replace(**{field: changes[field]})):
                yield base, changed
        for name in ROOTED:  # with the above: both only send, and both only wait
            yield Call(name, count, root=1), Call(name, count, root=0)
    for name in sorted({*COLLECTIVES} - {"barrier"}):
        yield Call(name, SMALL), Call(name, LARGE)
        yield Call(name, LARGE), Call(name, 0)
        yield Call(name, 2 * SMALL), Call(name, SMALL, "float64")  # the same number of bytes


CASES = list(differences())
MAKE_CALLS = """
    def make(group, name, count, dtype, op, root):
        x = np.full(count, rank + 1, dtype)
        if name == "barrier":
            return group.barrier()
        keywords = {"op": op} if name in REDUCING else {}
        keywords |= {"root": root} if name in ROOTED else {}
        if name == "scatter":
            keywords["out"], x = x, np.tile(x, group.size) if rank == root else None
        result = getattr(group, name)(x, **keywords)
        return None if result is None else np.unique(result).tolist()

    def run(index, group):
        attempt(f"call {index}", make, group, *CASES[index][rank == 1])
        # A third rank, which got none of the data that differs, may pass a barrier that the other
        # two have entered before they saw that data. They do not enter another.
        barriers = 2 if rank == 2 else 1
        attempt(f"later {index}", lambda: [group.barrier() for _ in range(barriers)])

    world = init()
    for first in range(0, len(CASES), 16):  # several at once, since most of the time is waiting
        indices = range(len(CASES))[first : first + 16]
        threads = [threading.Thread(target=run, args=(i, world.split(0))) for i in indices]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    note("world", world.allreduce(1))
"""


@pytest.mark.parametrize(
    ("size", "algorithm"), [(2, "auto"), (3, "auto"), (3, "ring"), (3, "binomial-tree")]
)
def test_every_difference_is_shown_on_every_rank(runner: RankRunner, size, algorithm):
    cases = [tuple(map(tuple, case)) for case in CASES]
    tables = f"CASES, REDUCING, ROOTED = {cases}, {REDUCING}, {ROOTED}"
    notes = [rank.notes() for rank in runner.finish(size, tables, MAKE_CALLS, algorithm=algorithm)]
    slowest = 0
    for index, case in enumerate(CASES):
        calls = [case[rank == 1] for rank in range(size)]
        made = max(own[f"call {index}"].began for own in notes)
        for rank, (call, own) in enumerate(zip(calls, notes, strict=True)):
            first, later = own[f"call {index}"], own[f"later {index}"]
            where = f"rank {rank} in {case[0]} against {case[1]}"
            if first.error is None:
                assert all(calls[peer] == call for peer in call.needs(rank, size)), where
                right = {"scan": [1], "broadcast": [call.root + 1], "scatter": [call.root + 1]}
                assert first.value == (right.get(call.name) if call.count else first.value), where
            for outcome in (first, later) if first.error else (later,):
                assert outcome.error == "MismatchError", where
                assert f"rank 1 called {case[1]}\n" in outcome.text, where
                assert f" called {case[0]}\n" in outcome.text, where
            slowest = max(slowest, later.at - made)
    assert [own["world"].value for own in notes] == [size] * size
    assert_prompt("mismatch", slowest, 2)


def test_the_error_as_a_user_sees_it(runner):
    body = """
        world = init()
        for _ in range(41):
            world.barrier()
        world.allreduce(np.ones(1024 - 24 * rank, np.float32))
    """
    result = runner.launch(2, body)
    assert result.returncode == 1
    for line in (
        "ringway.MismatchError: ranks disagree on collective 41 of the world group",
        '  rank 0 called allreduce(float32[1024], op="sum")',
        '  rank 1 called allreduce(float32[1000], op="sum")',
        "Every rank must make the same collective calls in the same order.",
    ):
        assert f"] {line}\n" in result.stderr
    assert "exited with code 1" in summary(result)


@pytest.mark.parametrize("delay", [0, 0.5])
def test_ranks_that_only_send_fail_at_exit(runner, delay):
    body = f"""
        world = init()
        time.sleep({delay} * rank)
        world.broadcast(np.ones(4), root=rank)
    """
    for rank in runner.ranks(2, body):
        assert rank.wait() == 1
        assert "rank 0 called broadcast(float64[4], root=0)" in rank.output()
        assert "rank 1 called broadcast(float64[4], root=1)" in rank.output()


def test_a_mismatch_that_was_caught_is_not_raised_again_at_exit(runner):
    for rank in runner.finish(2, 'attempt("sum", init().allreduce, np.ones(1 + rank))'):
        assert (rank["sum"].error, rank.output()) == ("MismatchError", "")


def test_a_mismatch_long_before_the_last_call_is_still_found(runner):
    body = """
        world = init()
        def send_only():
            world.broadcast(np.ones(4), root=rank)
            for _ in range(5000):
                world.broadcast(np.ones(4), root=0)
            world.close()
        attempt("calls", send_only)
    """
    assert [rank["calls"].error for rank in runner.finish(2, body)] == ["MismatchError"] * 2


def test_a_mismatch_with_many_calls_queued_behind_it_is_found(runner):
    body = """
        world = init()
        first = world.ibroadcast(np.ones(4), root=1 - rank)  # nothing is sent
        def queue_and_wait():
            for request in [first, *(world.iallreduce(np.ones(4)) for _ in range(600))]:
                request.wait()
        attempt("queue", queue_and_wait)
    """
    for rank in runner.finish(2, body):
        assert rank["queue"].error == "MismatchError"
        assert "rank 0 called broadcast(float64[4], root=1)" in rank["queue"].text


def test_a_frame_for_a_forgotten_call_does_not_block_the_calls_behind_it(runner):
    body = """
        world = init()
        def queue_and_wait():
            if rank == 0:
                attempt("refused", world.broadcast, np.ones(4), root=99)
            else:
                world.recv(np.ones(1), source=0)  # By then, rank 0 has forgotten that call.
                world.broadcast(np.ones(4), root=1)
            requests = [world.iallreduce(np.ones(1 << 20))]  # so large that neither can finish
            requests += [world.ibarrier() for _ in range(600)]
            if rank == 0:
                world.send(np.ones(1), dest=1)
            for request in requests:
                request.wait()
        attempt("queue", queue_and_wait)
    """
    for rank in runner.finish(2, body):
        assert rank["queue"].error == "MismatchError"
        assert "collective 0 of" in rank["queue"].text


OTHER_CALLS = {
    "iallreduce": (
        "g.iallreduce(np.ones(2 + rank)).wait()",
        'rank 1 called allreduce(float64[3], op="sum")',
    ),
    "exclusive": ("g.scan(np.ones(2), exclusive=rank == 1)", "exclusive=True"),
    "counts": (
        "g.allgather(np.ones(1), counts=[1, 2] if rank == 0 else [2, 1])",
        "They differ in their counts",
    ),
    "alltoall": (
        "g.alltoall(np.ones(2), send_counts=[1, 1], recv_counts=[1 + rank, 1])",
        "The part between them has 1 elements on the first, and 2 on the second",
    ),
    "split": ("g.split(0) if rank else g.allgather(np.ones(3, np.int64))", "1 called split(...)"),
    "object": (
        "g.broadcast_object(1) if rank else g.broadcast(5)",
        "rank 1 called broadcast_object(root=0)",
    ),
}


def test_other_kinds_of_calls(runner):
    lines = [
        f"g = world.split(0); attempt({name!r}, lambda: ({call}, g.barrier()))"
        for name, (call, _) in OTHER_CALLS.items()
    ]
    for rank in runner.finish(2, "world = init()", *lines):
        for name, (_, shown) in OTHER_CALLS.items():
            assert rank[name].error == "MismatchError", name
            assert shown in rank[name].text


REFUSED = [
    "g.allreduce('text')",
    "g.allreduce()",
    "g.allreduce(x, wrong=1)",
    "g.allreduce(x, op='median')",
    "g.allreduce(np.ones(4, int), op='mean')",
    "g.allreduce(x, out=np.ones(5))",
    "g.allreduce(np.broadcast_to(x, 4))",
    "g.iallreduce(None)",
    "g.broadcast(x, root=7)",
    "g.reduce_scatter(np.ones(3))",
    "g.alltoall(x, send_counts=[1, 1])",
    "g.allgather_object(threading.Lock())",
    "g.barrier(1)",
    "g.split('red')",
]


def test_the_call_after_a_refused_one_is_not_paired_with_an_earlier_one(runner):
    body = """
        world = init()
        for call in REFUSED:
            g, x = world.split(0), np.ones(4)
            if rank == 1:
                attempt(f"refused {call}", eval, call, globals())
            attempt(call, g.allreduce, x)
    """
    ranks = runner.finish(2, f"REFUSED = {REFUSED}", body)
    for call in REFUSED:
        assert ranks[1][f"refused {call}"].error in ("TypeError", "ValueError"), call
        for rank in ranks:
            assert rank[call].error == "MismatchError", call
            assert "rank 1 made a call that raised an error before it began" in rank[call].text


@pytest.mark.parametrize(
    ("refusals", "shown"), [(1, "raised an error before it began"), (600, "too long ago")]
)
def test_a_late_rank_learns_of_a_refusal_from_one_that_waits_further_on(runner, refusals, shown):
    body = f"""
        world = init()
        if rank == 0:
            for _ in range({refusals}):
                attempt("refused", world.broadcast, 1, root=7)
            attempt("call", world.barrier)
        else:
            time.sleep(1)  # the other asks first
            attempt("call", world.broadcast, 1)
    """
    for rank in runner.finish(2, body):
        assert rank["call"].error == "MismatchError"
        assert shown in rank["call"].text


@pytest.mark.parametrize("root", [7, 0], ids=["refused", "sent"])
def test_a_late_rank_learns_of_a_refusal_from_one_that_has_closed_the_group(runner, root):
    body = f"""
        group = init().split(0)
        if rank == 0:
            attempt("refused", group.broadcast, 1, root=7)
            attempt("last", group.broadcast, 1, root={root})
            group.close()
            open("closed", "w").close()
        else:
            wait_for_file("closed")
            attempt("call", group.broadcast, 1)
        init().barrier()
    """
    late = runner.finish(2, body)[1]["call"]
    assert late.error == "MismatchError"
    assert "collective 0" in late.text


def test_a_call_that_all_ranks_get_wrong_harms_nothing(runner):
    body = """
        g, x = init(), np.ones(4)
        for call in REFUSED:
            attempt(f"refused {call}", eval, call, globals())
            attempt(call, g.allreduce, 1)
        if rank == 1:
            attempt("send", g.send, x, dest=9)  # messages are not numbered
        attempt("sum", g.allreduce, 1)
    """
    for rank in runner.finish(2, f"REFUSED = {REFUSED}", body):
        assert all(rank[f"refused {call}"].error for call in REFUSED)
        assert [rank[call].value for call in [*REFUSED, "sum"]] == [2] * (len(REFUSED) + 1)


def test_peers_learn_of_a_refused_call_though_no_other_follows(runner):
    body = """
        world = init()
        attempt("sum", world.allreduce, "text" if rank else 1)
        wait_for_file("done")
    """
    ranks = runner.ranks(2, body)
    assert ranks[0]["sum"].error == "MismatchError"
    assert_prompt("refusal", ranks[0]["sum"].at - ranks[1]["sum"].at, 2)
