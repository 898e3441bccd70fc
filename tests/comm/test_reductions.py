"""Dtypes and operators on real ranks: the values, the rounding and the bits."""

import hashlib

import numpy as np
import pytest

import ringway
from ringway.settings import ALGORITHMS
from tests.oracles.numpy_collectives import (
    PATHS,
    REDUCING,
    assert_same,
    check_all,
    groups_of_eight,
    ops_of,
    reduced,
    variants,
)
from tests.support import forkserver
from tests.support.dtype_lists import COMPLEX, DTYPES, FLOATS, HALVES, INTEGERS

NUMPY_FLOATS = [dtype for dtype in FLOATS if dtype.name != "bfloat16"]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_dtype_with_every_op(size):
    calls = [
        call
        for dtype in DTYPES
        for op in ops_of(dtype)
        for rows, outs in [(67, (None,)), (1, PATHS)]
        for call in variants(REDUCING, [1], rows=rows, dtype=dtype, op=op, layouts=PATHS, outs=outs)
    ]
    for dtype in DTYPES:  # at a size that is sliced
        for op in ops_of(dtype):
            calls += variants(["allreduce", "scan"], rows=17_001, dtype=dtype, op=op)
    forkserver.spawn(check_all, size, calls)


def test_edge_values():
    def reduce_edges(world):
        def check(per_rank, dtype, op, expected):
            for length in (1, 10_001):
                got = world.allreduce(np.full(length, per_rank[world.rank], dtype), op)
                assert_same(got, np.full(length, expected, dtype))

        for dtype in INTEGERS:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            check([high, 1, 2], dtype, "sum", low + 2)
            check([high, high, 3], dtype, "prod", 3)
            check([high, low, 1], dtype, "min", low)
            check([1, high, low], dtype, "max", high)
        check([2048, 1, 1], HALVES[0], "sum", 2050)
        check([256, 1, 1], HALVES[1], "sum", 258)
        check([60_000, 60_000, -60_000], HALVES[0], "sum", 60_000)
        check([60_000] * 3, HALVES[0], "mean", 60_000)
        check([60_000] * 3, HALVES[0], "sum", np.inf)
        check([2.0**-24] * 3, HALVES[0], "sum", 3 * 2.0**-24)
        check([5e-324] * 3, np.float64, "sum", 1.5e-323)
        for dtype in FLOATS:
            check([np.inf, 1, -np.inf], dtype, "sum", np.nan)
            check([np.inf, 1, 0], dtype, "prod", np.nan)
            check([np.inf, 1, -np.inf], dtype, "min", -np.inf)
            assert np.signbit(world.allreduce(np.full(1, -0.0, dtype)).astype(float))

    forkserver.spawn(reduce_edges, 3)


def test_numbers_give_numbers():
    def reduce_numbers(world):
        def check(got, expected):
            assert (type(got), got) == (type(expected), expected)

        rank = world.rank
        check(world.allreduce(rank + 1), 6)
        check(world.allreduce(2**62 + rank, "max"), 2**62 + 2)
        check(world.allreduce(rank / 4, "mean"), 0.25)
        check(world.allreduce(rank + 1j), 3 + 3j)
        check(world.allreduce(rank == 1, "or"), True)
        check(world.allreduce(rank == 1, "and"), False)
        check(world.reduce(rank + 2, 1, "prod"), 24 if rank == 1 else None)
        check(world.scan(rank + 1), [1, 3, 6][rank])
        check(world.scan(rank + 1.0, "min", exclusive=True), [np.inf, 1.0, 1.0][rank])
        check(world.broadcast(rank + 0.5, 2), 2.5)
        for dtype in DTYPES:
            check(world.allreduce(dtype.type(rank), "max"), dtype.type(2))
            check(world.broadcast(dtype.type(rank), 1), dtype.type(1))
        assert_same(world.allgather(rank), np.arange(3))
        assert_same(world.allgather(np.float32(rank)), np.arange(3, dtype=np.float32))
        got = world.gather(rank / 2)
        assert got is None if rank else got.tolist() == [0, 0.5, 1]
        out = np.empty((), int)
        assert world.allreduce(rank, out=out) is out
        assert out == 3

    forkserver.spawn(reduce_numbers, 3)


@pytest.mark.parametrize("algorithm", ["auto", *ALGORITHMS[:-1]])
def test_all_ranks_get_the_same_bits_in_every_run(algorithm):
    """The inputs have sums that depend on the order, and NaNs and zeros of either sign."""
    # With "auto", one run has new interpreters, with their own hash seeds.
    second, floats = (ringway, NUMPY_FLOATS) if algorithm == "auto" else (forkserver, FLOATS)
    dtypes = floats + COMPLEX

    def digests(world, checker):
        found = []
        for length in (3, 700, 40_001):
            noise = np.random.default_rng(length).standard_normal((world.size, length))
            odd = np.select([noise > 2, noise < -2], [np.nan, -np.nan], np.round(noise / 2))
            for dtype in dtypes:
                for op, source in [("sum", noise), ("min", odd), ("max", odd), ("sum", odd)]:
                    got = world.allreduce(source[world.rank].astype(dtype), op)
                    found.append(hashlib.sha1(got.tobytes()).hexdigest())
                    if world.rank != checker:  # equal bits need only one check of their values
                        continue
                    inputs = source.astype(dtype)
                    if source is odd:
                        assert_same(got, reduced(inputs, op))
                    else:
                        exact = inputs.astype(complex).sum(axis=0)
                        assert np.allclose(got.astype(complex), exact, rtol=2**-8, atol=1e-5)
        return tuple(found)

    runs = [
        starter.spawn(digests, 5, checker, algorithm=algorithm)
        for starter, checker in [(forkserver, 0), (second, None)]
    ]
    assert len({*runs[0], *runs[1]}) == 1


@pytest.mark.parametrize("settings", [{}, {"algorithm": "ring", "segment_size": 4096}], ids=str)
def test_reproducible_sums_are_in_rank_order_at_every_size(settings):
    def sum_in_order(world):
        for group in groups_of_eight(world):
            rank, size = group.rank, group.size
            random = np.random.default_rng(size)
            noise = random.standard_normal((size, size * 6000)) * 3.0 ** random.integers(
                -5, 5, (size, size * 6000)
            )
            for dtype in NUMPY_FLOATS:
                for length in (size, size * 100, size * 6000):
                    inputs = noise[:, :length].astype(dtype)
                    x, total = inputs[rank], reduced(inputs, "sum")
                    assert_same(group.allreduce(x.copy()), total)
                    assert_same(group.allreduce(x.copy(), "mean"), reduced(inputs, "mean"))
                    assert_same(group.reduce_scatter(x), np.split(total, size)[rank])
                    assert_same(group.scan(x.copy()), reduced(inputs[: rank + 1], "sum"))
                    if (got := group.reduce(x.copy(), root=1)) is not None:
                        assert_same(got, total)

    forkserver.spawn(sum_in_order, 8, reproducible=True, **settings)
