"""Splitting and closing groups."""

import gc
import pickle
import time
import weakref

import numpy as np
import pytest

import ringway
from ringway.units import MiB
from tests.support.ranks import descriptors, memory_in_use, on_ranks, pattern, until


def ordered_by_key_and_then_by_rank(world):
    assert world.members == (0, 1, 2, 3)
    with world.split(-(2**40), key=[5, 0, 5, -1][world.rank]) as group:
        assert group.members == (3, 1, 0, 2)
        assert group.members[group.rank] == world.rank
        assert (group.size, group.local_size, group.local_rank) == (4, 4, group.rank)
        assert group.allgather(world.rank).tolist() == [3, 1, 0, 2]
        with group.split(group.rank // 2, key=-group.rank) as half:
            assert half.members == ((1, 3) if world.rank % 2 else (2, 0))
            other, x = 1 - half.rank, np.zeros(1, np.int64)
            assert half.sendrecv(world.rank, other, x, None).source == other
            assert x[0] == half.members[other]


def no_color_gives_no_group(world):
    assert world.split(None) is None
    group = world.split(None if world.rank == 1 else 0)
    assert (group is None) == (world.rank == 1)
    if group:
        assert group.allreduce(world.rank) == 5
        group.close()
    with world.split(np.int32(world.rank)) as alone:
        assert (alone.rank, alone.members, alone.allreduce(7)) == (0, (world.rank,), 7)


def overlapping_groups_work_at_once(world):
    groups = [world.split(world.rank // 2), world.split(world.rank % 2), world.split(0), world]
    order = np.random.default_rng(world.rank).permutation(len(groups))  # each rank has its own
    requests = {i: groups[i].iallreduce(np.full(MiB, world.rank + 10.0 * i)) for i in order}
    for i, request in requests.items():
        assert (request.wait() == sum(groups[i].members) + 10 * i * groups[i].size).all()
    for group in groups[:-1]:
        group.close()


def messages_stay_in_their_group(world):
    after, x = (world.rank + 1) % 4, np.zeros(1, np.int64)
    with world.split(0) as twin:
        world.send(1, after)
        twin.send(2, after)
        for group, value in ((twin, 2), (world, 1)):
            group.recv(x)
            assert x[0] == value


def a_stalled_group_holds_up_no_other(world):
    with world.split(0) as stalled:

        def start():
            return [stalled.ibroadcast(pattern(32 * MiB, world.rank)), stalled.iallreduce(1)]

        requests = start() if world.rank != 3 else None
        assert (world.allreduce(np.ones(MiB)) == 4).all()
        broadcast, total = requests or start()
        assert np.array_equal(broadcast.wait(), pattern(32 * MiB, 0))
        assert total.wait() == 4


def a_child_outlives_its_parent(world):
    with world.split(0) as parent:
        child = parent.split(world.rank % 2)
    with child:
        assert child.allreduce(1) == 2


def wrong_arguments(world):
    with pytest.raises(TypeError, match="color"):
        world.split("red")
    with pytest.raises(TypeError, match="key"):
        world.split(0, key=0.5)
    with pytest.raises(ValueError, match="64 bits"):
        world.split(2**63)
    with pytest.raises(TypeError, match="Group"):
        pickle.dumps(world)


def test_split():
    on_ranks(
        4,
        ordered_by_key_and_then_by_rank,
        no_color_gives_no_group,
        overlapping_groups_work_at_once,
        messages_stay_in_their_group,
        a_stalled_group_holds_up_no_other,
        a_child_outlives_its_parent,
        wrong_arguments,
    )


def a_closed_group_refuses_calls(world):
    with world.split(0) as group:
        receive = group.irecv(bytearray(1), world.rank)
    group.close()
    for call in (
        receive.wait,
        group.barrier,
        lambda: group.allreduce(np.ones(1)),
        lambda: group.send(b"x", 0),
        lambda: group.recv_object(),
        lambda: group.ibarrier().wait(),
        lambda: group.split(0),
    ):
        with pytest.raises(ValueError, match="closed"):
            call()


def closing_finishes_what_is_under_way(world):
    x, got = np.ones(2 * MiB), np.empty(4 * MiB, np.uint8)
    with world.split(0) as group:
        group.iallreduce(x[::2])
        if world.rank == 0:
            group.isend(pattern(4 * MiB), 1)
        else:
            group.recv(got)
            assert np.array_equal(got, pattern(4 * MiB))
    assert (x.reshape(-1, 2) == [2, 1]).all()


def closing_too_early_is_an_error_for_the_others(world):
    for call in (
        lambda g: g.barrier(),
        lambda g: g.recv_object(),
        lambda g: g.send(pattern(MiB), 0),
    ):
        with world.split(0) as group:
            if world.rank == 1:
                with pytest.raises(ringway.RankFailedError, match="closed the group") as error:
                    call(group)
                assert error.value.ranks == (0,)


def closed_groups_leave_nothing(world):
    def cycle():
        with world.split(0) as group:
            group.isend(np.ones(1000), 1 - group.rank)  # never received
            assert group.allreduce(1) == 2
        return weakref.ref(group)

    def batch():
        for _ in range(30):
            last = cycle()
        world.barrier()  # The native methods hold the group that was used last.

        def forgotten():  # true once the rank's other threads have seen the group close
            gc.collect()
            return last() is None

        until(forgotten)

    # Work in batches: groups pile up while those threads get no core, and the heap never shrinks.
    batch()
    time.sleep(0.1)  # the engine keeps closed groups until its next tick, which would hide a leak
    before = memory_in_use(), descriptors()
    for _ in range(50):
        batch()
    until(lambda: memory_in_use() - before[0] < MiB / 2)
    assert descriptors() == before[1]


def test_close():
    on_ranks(
        2,
        a_closed_group_refuses_calls,
        closing_finishes_what_is_under_way,
        closing_too_early_is_an_error_for_the_others,
        closed_groups_leave_nothing,
    )
