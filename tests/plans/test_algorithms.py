"""Every algorithm of every collective is proved right, and is as lean as it claims."""

import math

import pytest

from ringway import settings
from ringway.plans import Collective, algorithms, build
from ringway.plans.checker import check
from ringway.plans.collective import REDUCING, ROOTED
from ringway.plans.selection import REPRODUCIBLE
from ringway.plans.steps import Buffer, Receive, Reduce, Send

EVERY_ALGORITHM = [
    pytest.param(collective, algorithm, id=f"{collective.name.lower()}-{algorithm}")
    for collective in Collective
    if collective != Collective.BARRIER
    for algorithm in algorithms(collective)
]


def plans_of(collective, algorithm, size, root=0):
    return [build(collective, algorithm, rank, size, root) for rank in range(size)]


def steps_of(plan):
    return [step for steps in plan.rounds for step in steps]


def blocks_sent(plan):
    sends = [(step.blocks, step.to) for step in steps_of(plan) if isinstance(step, Send)]
    sends += [(step.into, step.forward) for step in steps_of(plan) if isinstance(step, Reduce)]
    return sum(len(blocks.numbers) * len(peers) for blocks, peers in sends)


@pytest.mark.parametrize(("collective", "algorithm"), EVERY_ALGORITHM)
def test_plans_are_right_for_any_size_and_root(collective, algorithm):
    cases = [(size, root) for size in range(1, 18) for root in range(size)] + [(64, 0), (64, 37)]
    for size, root in cases:
        if root == 0 or collective in ROOTED:
            proof = check(collective, plans_of(collective, algorithm, size, root), root)
            if collective in REDUCING and algorithm in REPRODUCIBLE:
                assert proof.rank_order


@pytest.mark.parametrize("algorithm", ["recursive-doubling", "binomial-tree", "double-tree"])
@pytest.mark.parametrize("size", [1000, 1024])
def test_plans_of_few_frames_are_right_for_many_ranks(algorithm, size):
    check(Collective.ALLREDUCE, plans_of(Collective.ALLREDUCE, algorithm, size))


@pytest.mark.parametrize("collective", [Collective.SCAN, Collective.EXSCAN])
@pytest.mark.parametrize("size", [33, 192, 1000])
def test_a_scan_by_doubling_takes_log_rounds_and_frames(collective, size):
    plans = plans_of(collective, "recursive-doubling", size)
    check(collective, plans)
    levels = math.ceil(math.log2(size))
    assert max(len(plan.rounds) for plan in plans) <= levels + 1
    assert max(map(blocks_sent, plans)) <= levels + 1


def test_a_barrier_is_an_allreduce():
    assert algorithms(Collective.BARRIER) == algorithms(Collective.ALLREDUCE)
    for algorithm in algorithms(Collective.BARRIER):
        plans = plans_of(Collective.BARRIER, algorithm, 5)
        assert plans == plans_of(Collective.ALLREDUCE, algorithm, 5)
        check(Collective.BARRIER, plans)


def test_the_setting_names_exactly_the_algorithms():
    names = {name for collective in Collective for name in algorithms(collective)}
    assert names == set(settings.ALGORITHMS)


def test_one_shot_allreduce_is_one_send_and_one_reduce():
    for plan in plans_of(Collective.ALLREDUCE, "one-shot", 6):
        assert [type(step) for step in steps_of(plan)] == [Send, Reduce]


@pytest.mark.parametrize("algorithm", ["sliced", "ring", "recursive-halving"])
@pytest.mark.parametrize("size", [2, 3, 7, 8, 11])
def test_allreduce_for_bandwidth_sends_the_least_possible(algorithm, size):
    for plan in plans_of(Collective.ALLREDUCE, algorithm, size):
        assert (plan.blocks, blocks_sent(plan)) == (size, 2 * (size - 1))


@pytest.mark.parametrize("size", range(2, 34))
def test_a_double_tree_sends_at_most_twice_the_data(size):
    for plan in plans_of(Collective.ALLREDUCE, "double-tree", size):
        assert blocks_sent(plan) <= 2 * plan.blocks


@pytest.mark.parametrize("size", [2, 3, 7, 8, 11, 1000])
def test_windows_take_log_rounds_for_any_size(size):
    halving = build(Collective.REDUCE_SCATTER, "recursive-halving", 1, size)
    doubling = build(Collective.ALLGATHER, "recursive-doubling", 1, size)
    assert len(halving.rounds) == len(doubling.rounds) == math.ceil(math.log2(size))


@pytest.mark.parametrize(
    "algorithm", ["one-shot", "sliced", "ring", "binomial-tree", "double-tree"]
)
def test_sums_that_are_only_passed_on_need_no_scratch(algorithm):
    for plan in plans_of(Collective.ALLREDUCE, algorithm, 9):
        kept = [step.into for step in steps_of(plan) if isinstance(step, Reduce) and step.keep]
        kept += [step.into for step in steps_of(plan) if isinstance(step, Receive)]
        assert {blocks.buffer for blocks in kept} == {Buffer.OUTPUT}


def test_alltoall_starts_at_a_different_peer_on_every_rank():
    first_peers = {plan.rounds[0][0].to for plan in plans_of(Collective.ALLTOALL, "one-shot", 8)}
    assert len(first_peers) == 8


def test_plans_are_cached():
    assert build(Collective.ALLREDUCE, "ring", 3, 64) is build(Collective.ALLREDUCE, "ring", 3, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Collective.GATHER, "ring", 0, 2), "gather has no algorithm 'ring'; it has one-shot"),
        ((Collective.ALLREDUCE, "ring", 2, 2), "rank=2 is not in a group of size 2"),
        ((Collective.REDUCE, "sliced", 0, 2, -1), "root=-1 is not in a group of size 2"),
    ],
)
def test_build_refuses_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments)
