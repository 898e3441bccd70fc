"""Scalars are reduced as Python would combine them, whatever type each rank gives."""

import functools
import itertools
import math
import operator

import numpy as np
import pytest

import ringway
from ringway.settings import ALGORITHMS
from tests.oracles.numpy_collectives import assert_same, ops_of
from tests.support import forkserver
from tests.support.dtype_lists import DTYPES
from tests.support.ranks import on_ranks

ARITHMETIC = {"sum": operator.add, "prod": operator.mul}
ORDER = {"min": min, "max": max}
BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
INTEGERS = [0, -7, 2**40 + 1]
REALS = [-0.0, 0.5, -3.0]


def check(got, expected):
    assert (type(got), repr(got)) == (type(expected), repr(expected))


def every_mix_of_types(world):
    for pool, ops in [
        ([False, True, *INTEGERS], BITWISE),
        ([False, True], ORDER),
        (INTEGERS + REALS, ORDER),
        ([True, -7, 0.5, 2 + 1j], ARITHMETIC),
    ]:
        for given, op in itertools.product(itertools.product(pool, repeat=world.size), ops):
            got = world.allreduce(given[world.rank], op)
            expected = functools.reduce(ops[op], given)
            assert (type(got), got) == (type(expected), expected), (given, op)


def flags_are_counted(world):
    check(world.allreduce(True), world.size)
    check(world.allreduce(np.float64(1) > 0), world.size)
    check(world.iallreduce(world.rank > 0).wait(), world.size - 1)
    check(world.reduce(True, 0), None if world.rank else world.size)
    check(world.scan(True), world.rank + 1)
    check(world.scan(True, exclusive=True), world.rank)
    check(world.allreduce(world.rank == 0, "mean"), 1 / world.size)


def large_integers_are_exact(world):
    n = world.size
    check(world.allreduce(2**62), n * 2**62)
    check(world.allreduce(-(10**30) - world.rank), -n * 10**30 - sum(range(n)))
    check(world.allreduce(10**7, "prod"), 10 ** (7 * n))
    check(world.scan(2**63 - 1), (world.rank + 1) * (2**63 - 1))
    check(world.allreduce(2**53 + 1 if world.rank == n - 1 else 2.0**53, "max"), 2**53 + 1)
    check(world.allreduce(2**127 - 1 if world.rank == n - 1 else 2.0**127, "min"), 2**127 - 1)
    check(world.allreduce(7 if world.rank == n - 1 else math.inf, "min"), 7)


def an_empty_sum_meets_any_float(world):
    for kind in (float, np.float32, np.float64):
        own = sum([kind(0.5)] * world.rank)
        total = 0.5 * sum(range(world.size)) if world.size > 1 else 0
        check(world.allreduce(own), total)
        check(world.allreduce(own, "mean"), total / world.size)


def nan_passes_through(world):
    for op, holder in itertools.product(("sum", "min", "max"), range(world.size)):
        assert math.isnan(world.allreduce(math.nan if world.rank == holder else 1, op))


CHECKS = (flags_are_counted, large_integers_are_exact, an_empty_sum_meets_any_float)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_numbers_combine_as_in_python(size):
    on_ranks(size, *CHECKS, nan_passes_through, *[every_mix_of_types] * (size > 1))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_numbers_with_every_algorithm(algorithm):
    on_ranks(5, *CHECKS, algorithm=algorithm, segment_size="1KiB")


def too_large_is_an_error_on_every_rank(world):
    for x, op in [(2**126, "sum"), (2**50, "prod"), (2**127 * world.rank, "min")]:
        with pytest.raises(OverflowError, match="more than 128 bits"):
            world.allreduce(x, op)
        request = world.iallreduce(x, op)
        world.barrier()
        assert request.done()
        with pytest.raises(OverflowError):
            request.wait()


def out_takes_only_what_it_can_hold(world):
    out = np.zeros((), np.int64)
    assert world.reduce(2, 1, out=out if world.rank == 1 else None) is (
        out if world.rank == 1 else None
    )
    assert out == (6 if world.rank == 1 else 0)
    with pytest.raises(OverflowError):
        world.allreduce(2**62, out=out)
    with pytest.raises(TypeError, match="cannot hold the result 3"):
        world.allreduce(True, out=np.zeros((), bool))
    with pytest.raises(TypeError, match="cannot hold the result 3j"):
        world.allreduce(1j, out=np.zeros(()))
    assert world.allreduce(0.25 if world.rank else sum([]), out=np.zeros(())) == 0.5
    alone = world.split(world.rank)
    with pytest.raises(TypeError, match=r"wait\(\) returns the result"):
        alone.iallreduce(1, out=out)


def numpy_scalars_of_one_type_behave_like_arrays(world):
    for dtype in DTYPES:
        x = np.array(125 + world.rank).astype(dtype)[()]
        for op in ORDER | BITWISE if dtype.kind == "b" else ops_of(dtype):
            for call in (world.allreduce, functools.partial(world.scan, exclusive=True)):
                got = call(x, op=op)
                assert type(got) is dtype.type
                assert_same(np.array([got]), call(np.array([x]), op=op))


def numpy_scalars_among_others_do_not_wrap(world):
    check(world.allreduce([np.uint8(200), 200, np.int16(200)][world.rank]), 600)
    check(world.allreduce([np.True_, True, False][world.rank], "or"), 1)


def a_number_is_no_array(world):
    with world.split(0) as group, pytest.raises(ringway.MismatchError, match=r"\(a number, op"):
        group.allreduce(np.ones(1) if world.rank else 1.0)


def test_limits_and_numpy_scalars():
    on_ranks(
        3,
        too_large_is_an_error_on_every_rank,
        out_takes_only_what_it_can_hold,
        numpy_scalars_of_one_type_behave_like_arrays,
        numpy_scalars_among_others_do_not_wrap,
        a_number_is_no_array,
    )


def test_a_mask_is_refused():
    def run(world):
        masked = np.ma.array([1.0, 1e20], mask=[False, world.rank == 1])
        for call in (
            lambda: world.allreduce(masked),
            lambda: world.allgather(masked),
            lambda: world.allreduce(np.ones(2), out=masked),
            lambda: world.allreduce(np.ma.masked),
            lambda: world.send(masked, 0),
            lambda: world.recv(masked),
        ):
            with pytest.raises(TypeError, match="is a masked array"):
                call()
        return world.allreduce(np.ma.array([1.0, 2.0])).tolist()

    assert forkserver.spawn(run, 2) == [[2.0, 4.0]] * 2
