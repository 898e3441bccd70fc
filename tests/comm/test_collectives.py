"""Every blocking collective against NumPy: over rank counts, algorithms and tuning settings.

The one job of 64 ranks, which takes long to start, is in test_memory.py.
"""

import sys
import time

import numpy as np
import pytest

import ringway
from ringway.settings import ALGORITHMS
from tests.oracles.numpy_collectives import (
    COLLECTIVES,
    FLOAT16,
    PATHS,
    REDUCING,
    check_all,
    check_in_groups_of_eight,
    variants,
)
from tests.support import forkserver
from tests.support.dtype_lists import HALVES


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_every_collective_from_every_root(size):
    calls = [
        call
        for rows, row in [(0, ()), (1, ()), (7, (3,)), (4, (0,)), (1001, ())]
        for layouts, roots in [(("plain",), [0]), (("subclass",), [size - 1]), (PATHS, range(size))]
        for outs in [(None,), layouts]
        for call in variants(roots=roots, rows=rows, row=row, layouts=layouts, outs=outs)
    ]
    calls += variants(roots=[size - 1], rows=40_003, outs=(None, "plain"))
    (ringway if size <= 3 else forkserver).spawn(check_all, size, calls)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm(algorithm):
    """Half precision is included, as it would differ if an algorithm rounded partial results."""
    calls = []
    for rows in (0, 1, 5, 1500):
        calls += variants(roots=[0, 2, 7], rows=rows, outs=(None, "plain", None))
    for rows, op in [(1, "sum"), (5, "mean"), (1500, "sum"), (1500, "mean")]:
        calls += variants(REDUCING, [1], rows=rows, dtype=FLOAT16, op=op)
    calls += variants(REDUCING, [1], rows=300, dtype=FLOAT16, op="prod", outs=("plain",))
    calls += variants(REDUCING, [1], rows=300, dtype=FLOAT16, op="max", outs=("plain",))
    calls += variants(REDUCING, [1], rows=300, dtype=np.dtype(np.uint8), op="xor")
    calls += variants(REDUCING, [1], rows=300, dtype=np.dtype(np.complex128), op="mean")
    forkserver.spawn(check_in_groups_of_eight, 8, calls, algorithm=algorithm, segment_size=2048)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {}),
        (3, {}),
        (2, {"segment_size": "1KiB", "buffer_memory": "1MiB"}),
        (5, {"segment_size": "1KiB", "buffer_memory": "1MiB", "inline_limit": 4096}),
        (3, {"segment_size": 1027, "inline_limit": 0}),
        (3, {"segment_size": "4MiB", "buffer_memory": "1MiB"}),
        (2, {"segment_size": "4MiB", "inline_limit": 0}),
        (2, {"inline_limit": 4096}),
        (3, {"inline_limit": 0, "eager_limit": 0}),
        (3, {"buffer_memory": "1MiB", "algorithm": "ring"}),
        (5, {"buffer_memory": "1MiB", "algorithm": "double-tree"}),
        (3, {"reproducible": True}),
    ],
    ids=str,
)
def test_sizes_around_the_limits(size, settings):
    sizes = [1, 255, 256, 257, 1024, 4095, 4096, 4097, 16_385, 65_536, 65_537]
    sizes += [262_144, 300_001] * (size < 5)  # those with 5 ranks have reached their limits by then
    calls = [
        call
        for turn, nbytes in enumerate(sizes)
        for call in variants(
            roots=[turn],
            rows=nbytes,
            dtype=np.dtype(np.uint8),
            outs=[(None,), ("plain",)][turn % 2],
        )
    ]
    calls += variants(REDUCING, rows=20_001, dtype=FLOAT16)
    calls += variants(rows=1001, dtype=np.dtype(np.complex128))
    forkserver.spawn(check_all, size, calls, **settings)


@pytest.mark.parametrize("size", [2, 3])
def test_arrays_larger_than_the_cache_and_the_buffers(size):
    calls = variants(roots=[1], rows=2_200_003, dtype=np.dtype(np.int32), outs=("unaligned", None))
    forkserver.spawn(check_all, size, list(calls), buffer_memory="4MiB")


@pytest.mark.parametrize("algorithm", ["auto", "binomial-tree", "pipeline"])
def test_a_rank_that_runs_ahead_overwrites_nothing(algorithm):
    """A rank that only sends returns early, and reuses its array while peers are still behind."""

    def run_ahead(world):
        for length in (1, 500, 70_000):
            x, ramp = np.empty(length, np.int64), np.arange(length)
            turns = range(40 if length > 500 else 600)
            if world.rank == 1:
                time.sleep(0.05)
            for turn in turns:
                x[:] = ramp + turn if world.rank == 0 else -1
                assert np.array_equal(world.broadcast(x), ramp + turn)
            if world.rank == 1:
                time.sleep(0.05)
            for turn in turns:
                x[:] = ramp + turn + world.rank
                if world.reduce(x, root=1) is not None:
                    assert np.array_equal(x, 3 * (ramp + turn + 1))

    forkserver.spawn(run_ahead, 3, algorithm=algorithm, buffer_memory="1MiB")


@pytest.mark.parametrize("algorithm", ["auto", "ring", "double-tree"])
def test_nobody_leaves_a_barrier_before_all_have_entered(algorithm):
    def pass_barriers(world):
        times = []
        for late in range(world.size):
            if world.rank == late:
                time.sleep(0.02)
            entered = time.monotonic()
            assert world.barrier() is None
            times.append((entered, time.monotonic()))
        return times

    times = np.array(forkserver.spawn(pass_barriers, 5, algorithm=algorithm))
    assert (times[..., 0].max(axis=0) <= times[..., 1].min(axis=0)).all()


def test_counts_as_users_give_them():
    def exchange(world):
        rank, counts = world.rank, [2, 0, 1]
        whole = np.arange(6).reshape(3, 2)
        own = np.split(whole, [2, 2])[rank]
        for form in (tuple, np.array, iter, lambda counts: np.array(counts, np.uint8)):
            assert np.array_equal(world.allgather(own, counts=form(counts)), whole)
            got = world.alltoall(whole, send_counts=form(counts))
            assert np.array_equal(got, np.tile(own, (3, 1)))

        # Only the root needs counts.
        got = world.gather(own, 1, counts=counts if rank == 1 else None)
        assert np.array_equal(got, whole) if rank == 1 else got is None
        got = world.scatter(whole, 1, out=np.empty_like(own), counts=counts if rank == 1 else None)
        assert np.array_equal(got, own)

        # Equal counts are the same call as none, and out may have any shape.
        equal = [1, 1, 1] if rank else None
        got = world.allgather(whole[rank : rank + 1], out=np.empty(6, int), counts=equal)
        assert np.array_equal(got, whole.ravel())
        assert np.array_equal(world.reduce_scatter(whole, counts=equal), [3 * whole[rank]])
        assert np.array_equal(world.alltoall(whole, recv_counts=equal), [whole[rank]] * 3)

        # Nobody has anything.
        assert world.allgather(whole[:0], counts=[0, 0, 0]).shape == (0, 2)
        assert world.reduce_scatter(whole[:0], counts=[0, 0, 0]).shape == (0, 2)
        assert world.alltoall(whole[:0], send_counts=[0, 0, 0]).shape == (0, 2)

    forkserver.spawn(exchange, 3)


def test_a_warm_plain_call_runs_no_python():
    def frames_entered(world):
        def call_all(x, whole, other):
            world.barrier()
            world.allreduce(x)
            world.allreduce(whole, "max", out=other)
            world.reduce(x, root=1, op="min")
            world.scan(x, exclusive=True)
            world.scan(whole, out=other)
            world.broadcast(x, 1)
            world.allgather(x)
            world.allgather(x, out=whole)
            world.gather(x, root=1)
            world.scatter(whole, out=x)
            world.reduce_scatter(whole)
            world.alltoall(whole, out=other)

        def record(frame, event, _):
            if event == "call":
                entered.append(frame.f_code.co_name)

        entered = []
        for dtype in (np.dtype(np.int64), *HALVES):
            for length in (1, 300_000):
                arrays = np.zeros(length, dtype), *np.zeros((2, 2 * length), dtype)
                call_all(*arrays)
                sys.setprofile(record)
                call_all(*arrays)
                sys.setprofile(None)
        return entered

    assert forkserver.spawn(frames_entered, 2) == [["call_all"] * 6] * 2


def test_the_reference_covers_every_collective():
    blocking = {name[1:] for name in vars(ringway.Group) if name[0] == "i"}
    blocking -= {"send", "recv", "send_object", "recv_object"}
    assert blocking - {"barrier"} == set(COLLECTIVES) - {"exscan"}
