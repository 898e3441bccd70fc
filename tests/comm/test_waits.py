"""Waiting for any or all of several requests."""

import signal
import threading
import time

import numpy as np
import pytest

import ringway
from tests.support.ranks import on_ranks


def any_gives_the_one_that_has_ended(world):
    with world.split(0) as group:
        groups, order = [world, group, world, group], [3, 0, 2, 1]
        if world.rank == 1:
            for tag in order:
                groups[tag].send(tag, 0, tag)
                world.recv_object(0)
            return
        got = np.full((4, 1), -1)
        requests = [one.irecv(got[tag], 1, tag) for tag, one in enumerate(groups)]
        for tag in order:
            assert ringway.wait_any(requests) == tag
            assert got[tag] == tag
            assert requests[tag].wait(0) == (1, tag, 8)
            assert ringway.wait_any(iter(requests), timeout=0) == tag
            requests[tag] = None
            world.send_object("next", 1)


def all_gives_the_results_in_order(world):
    other, x = 1 - world.rank, np.zeros(1, np.int64)
    requests = [world.irecv(x, other), None, world.iallreduce(2), world.isend(3, other)]
    assert ringway.wait_all(requests) == [(other, 0, 8), None, 4, None]
    assert ringway.wait_all(requests=tuple(requests), timeout=0)[2] == 4
    assert ringway.wait_all([]) == []


def a_timeout_leaves_the_calls_under_way(world):
    requests = [world.irecv_object(1 - world.rank, tag) for tag in (1, 2)]
    for wait in (ringway.wait_any, ringway.wait_all):
        for timeout in (0, 0.1):
            start = time.monotonic()
            with pytest.raises(ringway.DeadlineError, match="tag 1"):
                wait(requests, timeout)
            assert time.monotonic() - start >= timeout
    world.barrier()
    for tag in (2, 1):
        world.send_object(tag, 1 - world.rank, tag)
    assert ringway.wait_all(requests) == [1, 2]


def a_failed_request_has_ended(world):
    idle, short = world.irecv(bytearray(1), tag=1), world.irecv(bytearray(1), tag=2)
    world.send(b"long", 1 - world.rank, 2)
    assert ringway.wait_any([idle, short]) == 1
    with pytest.raises(ringway.MessageTooLongError):
        ringway.wait_all([short, idle])
    assert idle.cancel()
    assert world.recv(bytearray(4)).nbytes == 4


def another_thread_or_a_signal_ends_the_wait(world):
    requests = [world.irecv_object(world.rank, tag) for tag in (0, 1)]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        ringway.wait_any(requests)
    sender = threading.Timer(0.05, world.send_object, ("late", world.rank, 1))
    sender.start()
    assert ringway.wait_any(requests) == 1
    sender.join()
    assert requests[0].cancel()


def wrong_arguments_are_refused(world):
    request = world.ibarrier()
    for wait in (ringway.wait_any, ringway.wait_all):
        for error, text, arguments, keywords in [
            (TypeError, "list of requests", (request,), {}),
            (TypeError, r"requests\[1\]", ([request, 5],), {}),
            (ValueError, "timeout", ([request], -1), {}),
            (TypeError, "timeout", ([request], "1"), {}),
            (TypeError, "limit", ([request],), {"limit": 1}),
            (TypeError, "requests", (), {}),
        ]:
            with pytest.raises(error, match=text):
                wait(*arguments, **keywords)
    for empty in ([], [None]):
        with pytest.raises(ValueError, match="no request"):
            ringway.wait_any(empty)
    assert request.wait(timeout=None) is None


def test_wait_any_and_wait_all():
    on_ranks(
        2,
        any_gives_the_one_that_has_ended,
        all_gives_the_results_in_order,
        a_timeout_leaves_the_calls_under_way,
        a_failed_request_has_ended,
        another_thread_or_a_signal_ends_the_wait,
        wrong_arguments_are_refused,
    )
