"""Group's methods run in C++, and still behave like Python's."""

import gc
import inspect
import operator
import sys
import weakref

import numpy as np
import pytest

import ringway
from tests.support.ranks import on_ranks


def ordinary_calls_run_no_python_code(world):
    other, x, y = 1 - world.rank, np.ones(4), np.ones(4)
    counts, raw = np.array([2, 2]), bytearray(32)

    def calls():
        world.sendrecv(x, other, y, other, recv_tag=0)
        ringway.wait_all([world.irecv(raw, other), world.isend(x, other)])
        ringway.wait_any([world.iallreduce(x, "max")])
        world.scan(3, exclusive=True)
        world.allreduce(np.float32(1))
        world.broadcast(2.5)
        world.allgather(x[: 2 - other], counts=(1, 2))
        world.alltoall(x, send_counts=[2, 2])
        world.ialltoall(x, out=y, send_counts=counts, recv_counts=counts).wait()
        world.reduce_scatter(x, counts=[1, 3])
        world.send_object({"a": 1}, other)
        world.probe(objects=True)
        world.irecv_object(other).wait()
        world.allgather_object({"a": 1})
        world.alltoall_object([1, 2])
        world.allreduce_object(1, operator.add)

    calls()
    entered = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    calls()
    sys.setprofile(None)
    gc.enable()
    assert entered == [calls.__code__], entered


def arguments_bind_as_in_python(world):
    keywords = {"".join(["o", "p"]): "".join(["m", "ax"])}  # strings that are not interned
    assert world.allreduce(x=world.rank, **keywords) == 1
    for text, call in [
        ("missing 1 required", lambda: world.allreduce()),
        ("multiple values", lambda: world.iallreduce(1, x=1)),
        ("unexpected keyword", lambda: world.barrier(timeout=1)),
        ("keyword-only argument: 'out'", lambda: world.scatter(None)),
        ("timeout", lambda: world.ibarrier().wait(limit=1)),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
    assert world.allreduce(1) == 2


def a_bytearray_cannot_be_resized_during_a_call(world):
    raw = bytearray(4)
    request = world.irecv(raw)
    with pytest.raises(BufferError):
        raw.clear()
    assert request.cancel()


class Holder(np.ndarray):
    pass


def a_request_in_a_cycle_is_collected(world):
    x = np.ones(2).view(Holder)
    x.request = world.iallreduce(x)
    x.request.wait()
    alive = weakref.ref(x.request)
    del x
    gc.collect()
    assert alive() is None


def test_native_methods():
    on_ranks(
        2,
        ordinary_calls_run_no_python_code,
        arguments_bind_as_in_python,
        a_bytearray_cannot_be_resized_during_a_call,
        a_request_in_a_cycle_is_collected,
    )


def test_help_describes_the_native_methods():
    assert list(inspect.signature(ringway.Group.isend).parameters) == ["self", "x", "dest", "tag"]
    for documented in (ringway.Group.probe, ringway.Request.wait, ringway.wait_any):
        assert "Returns:" in inspect.getdoc(documented)
    assert ringway.Request[int].__origin__ is ringway.Request
