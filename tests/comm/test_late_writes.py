"""A call writes its result before it ends, whatever the array's layout, and never afterwards."""

import itertools
import time

import numpy as np
import pytest

from tests.support.ranks import on_ranks, until

RECORD = np.dtype([("a", ">i2"), ("kept", "f4"), ("b", [("c", ">c8", 2), ("d", ">U2")], 2)])


def layouts(rows):
    """Yield arrays of ones that the engine cannot use in place, each after its parent array."""
    for dtype, select in [
        ("f8", lambda whole: whole[:, 0]),
        ("i1", lambda whole: whole[::-1, 1:]),
        ("i2", lambda whole: whole.T),
        ("f4", lambda whole: whole[:, None, ::2]),
        (">c16", lambda whole: whole),
    ]:
        whole = np.ones((rows, 3), dtype)
        yield whole, select(whole)


def collectives_that_nobody_waits_for(world):
    for rows, keeps_request in itertools.product((4, 200_000), (False, True)):
        for whole, x in layouts(rows):
            request = world.iallreduce(x) if keeps_request else world.iallreduce(x) and None
            world.barrier()  # collectives end in the order of their calls
            assert (x == 2).all()
            assert (whole == 2).sum() == x.size
            whole[:] = 7
            for _ in range(3):
                world.ibarrier().wait()
            assert request is None or request.wait() is x
            assert (whole == 7).all()


def receives_that_nobody_waits_for(world):
    other = 1 - world.rank
    for rows in (4, 200_000):
        for whole, x in layouts(rows):
            sent = (np.arange(x.size) % 100 + 2).astype(x.dtype).reshape(x.shape)
            world.irecv(x, other)
            world.isend(sent, other).wait()
            until(lambda: (x == sent).all())  # noqa: B023
            assert (whole != 1).sum() == x.size
            whole[:] = 7
            world.ibarrier().wait()
            assert (whole == 7).all()


def a_result_comes_while_the_program_makes_no_call(world):
    x = np.ones((4, 2))[:, 0]
    time.sleep(0.05 * world.rank)
    world.iallreduce(x)
    until(lambda: (x == 2).all())


def some_fields_of_a_record(world):
    sent = np.zeros(50_000, RECORD)
    sent["a"], sent["kept"] = np.arange(len(sent)) % 1000, 1
    sent["b"]["c"], sent["b"]["d"] = 1 + 2j, "é!"
    got = np.zeros_like(sent)
    got["kept"] = 5
    source = sent if world.rank == 0 else got
    world.ibroadcast(source[["a", "b"]])
    world.barrier()
    if world.rank == 1:
        assert (got[["a", "b"]] == sent[["a", "b"]]).all()
        assert (got["kept"] == 5).all()


def bytes_that_end_within_an_element(world):
    x = np.full((3, 2), 0x0101, "<u2")
    world.sendrecv(b"\2\3\4", world.rank, x[:, 0], world.rank)
    assert x.ravel().tolist() == [0x0302, 0x0101, 0x0104, 0x0101, 0x0101, 0x0101]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_results_of_any_layout_are_in_place_when_the_call_ends(transport):
    on_ranks(
        2,
        collectives_that_nobody_waits_for,
        receives_that_nobody_waits_for,
        a_result_comes_while_the_program_makes_no_call,
        some_fields_of_a_record,
        bytes_that_end_within_an_element,
        transport=transport,
    )
