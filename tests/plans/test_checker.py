"""The checker rejects wrong plans of every kind, and says where they go wrong."""

import re

import pytest
from msgspec.structs import replace

from ringway.plans import Collective, algorithms, build
from ringway.plans.checker import PlanError, check
from ringway.plans.steps import (
    FRAMES_IN_FLIGHT,
    Copy,
    Peer,
    Receive,
    Reduce,
    Send,
    inputs,
    outputs,
    plan,
    scratch,
)

IN, OUT, SCRATCH = inputs(0), outputs(0), scratch(0)
SEND, SUM = Send(IN, (0,)), Reduce((Peer(0), IN), OUT)  # rank 1 of 2 in a one-shot allreduce


def one_shot(collective, size):
    return [build(collective, "one-shot", rank, size) for rank in range(size)]


def with_last_rank(*rounds, collective=Collective.ALLREDUCE, size=2):
    """One-shot plans, but the last rank has these rounds."""
    *others, last = one_shot(collective, size)
    return collective, [*others, plan(last.blocks, *rounds)]


def rejects(message):
    return pytest.raises(PlanError, match=".*".join(map(re.escape, message.split("..."))))


WRONG_ALLREDUCES = {
    "rank 1, round 0, step 0 (Send): rank 1 is not a peer": [[Send(IN, (1,))]],
    "rank 1, round 1, step 0 (Receive): rank 2 is not a peer": [[SEND], [Receive(2, OUT)]],
    "(Reduce): its result goes nowhere": [[SEND], [replace(SUM, keep=False)]],
    "(Reduce): INPUT is never written": [[SEND], [replace(SUM, into=IN)]],
    "(Receive): INPUT is never written": [[SEND], [Receive(0, IN)]],
    "(Copy): a copy goes from INPUT to OUTPUT": [[Copy(IN, SCRATCH)]],
    "(Send): blocks [0, 0] are not one or more different blocks": [[Send(inputs(0, 0), (0,))]],
    "(Send): blocks [] are not one or more different blocks": [[Send(inputs(), (0,))]],
    "(Send): this rank's INPUT has no block 1": [[Send(inputs(1), (0,))]],
    "(Reduce): blocks [1] do not line up with [0]": [[Reduce((inputs(1),), OUT)]],
    "round 0, step 1 (Send): the round sends to rank 0 twice": [[SEND, SEND]],
    "step 1 (Receive): the round takes from rank 0 twice": [[SUM, Receive(0, SCRATCH)]],
    "step 1 (Copy)...in the same round": [[SEND], [SUM, Copy(IN, OUT)]],
    "step 0 (Send): touches INPUT block 0, which rank 1, round 0, step 1 (Reduce) writes in the "
    "same round (when INPUT and OUTPUT are the same memory)": [[SEND, SUM]],
    "round 1, step 0 (Send): reads INPUT block 0 after its result is written (when": [
        [SUM],
        [SEND],
    ],
    "(Send): reads OUTPUT block 0 before it is written": [[Send(OUT, (0,))], [SUM]],
    "(Reduce): reads SCRATCH block 0 before it is written": [
        [SEND],
        [Reduce((Peer(0), SCRATCH), OUT)],
    ],
    "(Reduce): expects a partial result, but rank 0, round 0, step 0 (Send) sent INPUT data": [
        [SEND],
        [Reduce((Peer(0, partial=True), IN), OUT)],
    ],
    "(Receive): expects a partial result": [[SEND], [Receive(0, SCRATCH)]],
    "rank 0, round 1, step 0 (Reduce): expects no partial result...sent SCRATCH data": [
        [Reduce((IN,), SCRATCH, forward=(0,))],
        [SUM],
    ],
    "rank 1, round 2, step 0 (Reduce): reduces OUTPUT block 0, which is final": [
        [SEND],
        [SUM],
        [Reduce((OUT,), OUT)],
    ],
    "rank 0, round 1, step 0 (Reduce): reduces what rank 1...sent, which is final": [
        [replace(SUM, forward=(0,))]
    ],
    "(Reduce): counts the input of rank 1 twice": [[SEND], [Reduce((Peer(0), IN, IN), OUT)]],
    "rank 1, round 1, step 0 (Receive): OUTPUT block 0 lacks the input of rank 1": [
        [SEND],
        [Receive(0, OUT)],
    ],
    "rank 1: OUTPUT block 0 is never written": [[SEND], [replace(SUM, into=SCRATCH)]],
    "(Reduce): OUTPUT block 0 is summed as (1, 0), but on rank 0 as (0, 1)": [
        [SEND],
        [Reduce((IN, Peer(0)), OUT)],
    ],
    "rank 1, round 1, step 0 (Send): rank 0 never takes this frame": [[SEND], [SEND], [SUM]],
    "deadlock: rank 0, round 1, step 0 (Reduce) waits for a frame from rank 1": [[SUM]],
}


def test_the_plan_that_the_wrong_ones_start_from_is_right():
    assert check(*with_last_rank([SEND], [SUM])).rank_order


@pytest.mark.parametrize(("message", "rounds"), WRONG_ALLREDUCES.items())
def test_a_wrong_allreduce(message, rounds):
    with rejects(message):
        check(*with_last_rank(*rounds))


@pytest.mark.parametrize(
    ("collective", "steps", "message"),
    [
        (Collective.REDUCE, [SEND, Copy(IN, OUT)], "this rank's OUTPUT has no block 0"),
        (Collective.GATHER, [SEND], "this rank's INPUT has no block 0"),
        (Collective.SCATTER, [Copy(inputs(1), outputs(1))], "this rank's INPUT has no block 1"),
        (Collective.REDUCE_SCATTER, [SUM], "this rank's OUTPUT has no block 0"),
        (Collective.BROADCAST, [Reduce((Peer(0),), OUT)], "broadcast has no operator"),
        (Collective.EXSCAN, [SUM], "OUTPUT block 0 should not hold the input of rank 1"),
        (
            Collective.REDUCE_SCATTER,
            [Send(inputs(1), (0,)), Reduce((Peer(0), inputs(1)), outputs(1))],
            "takes blocks [0], but rank 1, round 0, step 0 (Send) sent [1]",
        ),
        (
            Collective.ALLTOALL,
            [Send(inputs(1), (0,)), Copy(inputs(1), outputs(1)), Receive(0, OUT)],
            "takes blocks [1], but rank 1, round 0, step 0 (Send) sent [1]",
        ),
    ],
)
def test_a_wrong_plan_of_another_collective(collective, steps, message):
    with rejects(message):
        check(*with_last_rank(steps, collective=collective))


def test_a_broadcast_must_reach_everyone():
    plans = [plan(1, [Send(IN, (1,))]), plan(1, [Receive(0, OUT)]), plan(1)]
    with rejects("rank 2: OUTPUT block 0 lacks the input of rank 0"):
        check(Collective.BROADCAST, plans)


def test_block_counts_must_fit():
    first, second = one_shot(Collective.ALLGATHER, 2)
    with rejects("rank 1 has 3 blocks, but rank 0 has 2"):
        check(Collective.ALLGATHER, [first, replace(second, blocks=3)])
    with rejects("the plans have 3 blocks, not one for each rank"):
        check(Collective.ALLGATHER, [replace(first, blocks=3), replace(second, blocks=3)])
    with rejects("the plans have no blocks"):
        check(Collective.ALLREDUCE, [plan(0)])


def test_ranks_must_come_to_the_same_segment_size():
    first, second = (build(Collective.ALLREDUCE, "sliced", rank, 2) for rank in range(2))
    wide = plan(2, [Reduce((inputs(0, 1),), scratch(0, 1))], *second.rounds)
    with rejects("segments differ: rank 1 has width 2, but rank 0 1"):
        check(Collective.ALLREDUCE, [first, wide])
    with rejects("rank 1 needs a width of 2, but states 1"):
        check(Collective.ALLREDUCE, [first, replace(wide, width=1)])
    check(Collective.ALLREDUCE, [replace(first, width=2), wide])


def test_brackets_are_part_of_the_order():
    grouped = [
        [Send(IN, (0, 1))],
        [Reduce((Peer(1), IN), SCRATCH)],
        [Reduce((Peer(0), SCRATCH), OUT)],
    ]
    with rejects("is summed as (0, (1, 2)), but on rank 0 as (0, 1, 2)"):
        check(*with_last_rank(*grouped, size=3))


@pytest.mark.parametrize("algorithm", ["ring", "recursive-doubling", "binomial-tree"])
def test_other_orders_are_not_taken_for_rank_order(algorithm):
    plans = [build(Collective.ALLREDUCE, algorithm, rank, 4) for rank in range(4)]
    assert not check(Collective.ALLREDUCE, plans).rank_order


def send_all_then_sum(rank, blocks):
    sends = [[Send(inputs(block), (1 - rank,))] for block in range(blocks)]
    sums = [
        [Reduce((Peer(0), inputs(block)) if rank else (inputs(block), Peer(1)), outputs(block))]
        for block in range(blocks)
    ]
    return plan(blocks, *sends, *sums)


def test_only_so_many_frames_are_in_flight():
    check(Collective.ALLREDUCE, [send_all_then_sum(rank, FRAMES_IN_FLIGHT) for rank in range(2)])
    too_many = [send_all_then_sum(rank, FRAMES_IN_FLIGHT + 1) for rank in range(2)]
    with rejects("deadlock: rank 0...waits for room to send to rank 1; rank 1...to rank 0"):
        check(Collective.ALLREDUCE, too_many)


def test_a_reduce_holds_its_frames_until_it_can_forward():
    def fill_then_forward(peer):
        fill = [[Send(IN, (peer,))]] * FRAMES_IN_FLIGHT
        return plan(1, *fill, [Reduce((Peer(peer), IN), SCRATCH, forward=(peer,))])

    with rejects("deadlock: ...(Reduce) waits for room to send to rank 1"):
        check(Collective.ALLREDUCE, [fill_then_forward(1), fill_then_forward(0)])


def test_a_send_to_several_needs_room_at_all_of_them():
    root = plan(1, *[[Send(IN, (1,))]] * FRAMES_IN_FLIGHT, [Send(IN, (2, 1))])
    behind = plan(1, [Receive(2, OUT)], *[[Receive(0, OUT)]] * (FRAMES_IN_FLIGHT + 1))
    relay = plan(1, [Receive(0, OUT)], [Send(OUT, (1,))])
    with rejects("deadlock: ...room to send to rank 1...(Receive) waits for a frame from rank 0"):
        check(Collective.BROADCAST, [root, behind, relay])


@pytest.mark.parametrize("collective", Collective, ids=lambda collective: collective.name)
def test_no_step_of_any_algorithm_can_be_left_out(collective):
    for algorithm in algorithms(collective):
        plans = [build(collective, algorithm, rank, 5) for rank in range(5)]
        for rank, whole in enumerate(plans):
            for left_out in (step for steps in whole.rounds for step in steps):
                rounds = ([s for s in steps if s is not left_out] for steps in whole.rounds)
                broken = [*plans[:rank], plan(whole.blocks, *rounds), *plans[rank + 1 :]]
                with pytest.raises(PlanError):
                    check(collective, broken)
