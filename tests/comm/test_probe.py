"""Probing for messages, the peer `NO_RANK`, and the two tags of `sendrecv`."""

import numpy as np
import pytest

import ringway
from ringway import NO_RANK
from ringway.units import MiB
from tests.support import forkserver
from tests.support.ranks import on_ranks, pattern, until


def a_probe_describes_the_message_and_leaves_it(world):
    other = 1 - world.rank
    assert world.probe(wait=False) is None
    world.barrier()
    sends = [world.isend(pattern(size), other, tag) for tag, size in enumerate((3, 2 * MiB))]
    assert world.probe(other, 1) == (other, 1, 2 * MiB)
    assert world.probe() == world.probe(wait=False) == (other, 0, 3)
    assert world.probe(tag=5, wait=False) is None
    assert world.probe(objects=True, wait=False) is None
    for _ in sends:
        status = world.probe()
        got = np.empty(status.nbytes, np.uint8)
        assert world.recv(got, status.source, status.tag) == status
        assert np.array_equal(got, pattern(status.nbytes))
    ringway.wait_all(sends)


def a_probe_finds_objects(world):
    world.send_object("text", 1 - world.rank, 4)
    until(lambda: world.probe(objects=True, wait=False))
    assert world.probe(wait=False) is None
    status = world.probe(objects=True)
    assert world.recv_object(status=True) == ("text", status)


def wrong_arguments_harm_nothing(world):
    x = np.zeros(1)
    for error, text, call in [
        (ValueError, "source=2", lambda: world.probe(2)),
        (ValueError, "source=-1", lambda: world.probe(-1)),
        (TypeError, "tag must be", lambda: world.probe(0, "a")),
        (TypeError, "positional", lambda: world.probe(0, 0, False)),
        (ValueError, "recv_tag=-1", lambda: world.sendrecv(x, 0, x, 0, recv_tag=-1)),
        (ValueError, "source=2", lambda: world.sendrecv(x, 0, x, 2)),
        (ValueError, "tag=-1", lambda: world.send(x, NO_RANK, -1)),
        (ValueError, "read-only", lambda: world.recv(b"x", NO_RANK)),
        (ValueError, "root=", lambda: world.broadcast(x, NO_RANK)),
    ]:
        with pytest.raises(error, match=text):
            call()
    world.barrier()
    assert world.probe(wait=False) is None


def calls_with_no_rank_do_nothing(world):
    x, nothing = np.ones(2), (NO_RANK, 0, 0)
    assert world.send(x, NO_RANK) is world.send_object(1, NO_RANK) is None
    assert world.recv(x, NO_RANK) == world.probe(NO_RANK) == nothing
    assert world.sendrecv(x, NO_RANK, x, NO_RANK, 7) == (NO_RANK, 7, 0)
    assert world.recv_object(NO_RANK) is None
    assert world.recv_object(NO_RANK, status=True) == (None, nothing)
    requests = [
        world.irecv(x, NO_RANK),
        world.isend(x, NO_RANK),
        world.irecv_object(NO_RANK),
        world.isend_object(1, NO_RANK),
    ]
    assert all(request.done() for request in requests)
    assert not requests[0].cancel()
    assert ringway.wait_any(requests) == 0
    assert ringway.wait_all(requests) == [nothing, None, None, None]
    assert x.tolist() == [1, 1]


def a_shift_along_a_line(world):
    after, before = (1, NO_RANK) if world.rank == 0 else (NO_RANK, 0)
    x = np.full(2, world.rank + 5)
    assert world.sendrecv(x, after, x, before) == (before, 0, 16 * world.rank)
    assert x.tolist() == [5, 5]


def sendrecv_takes_two_tags(world):
    other, got = 1 - world.rank, np.zeros(1, np.int64)
    world.send(-1, other, world.rank + 2)
    assert world.sendrecv(7, other, got, other, world.rank, other) == (other, other, 8)
    assert got[0] == 7
    assert world.recv(got).tag == other + 2


def test_probe_no_rank_and_recv_tag():
    on_ranks(
        2,
        a_probe_describes_the_message_and_leaves_it,
        a_probe_finds_objects,
        wrong_arguments_harm_nothing,
        calls_with_no_rank_do_nothing,
        a_shift_along_a_line,
        sendrecv_takes_two_tags,
    )


def test_a_probe_that_times_out_leaves_the_group_usable():
    def check(world):
        with pytest.raises(ringway.DeadlineError, match="probing for an array with tag 3"):
            world.probe(0, 3)
        world.send(b"!", 0, 3)
        return world.probe(0, 3)

    assert forkserver.spawn(check, 1, timeout=0.2) == [(0, 3, 1)]


def test_probing_for_a_rank_that_has_left():
    def check(world):
        group = world.split(0)
        if world.rank == 1:
            group.close()
            return
        with pytest.raises(ringway.RankFailedError):
            group.probe(1)
        group.close()
        with pytest.raises((ValueError, ringway.RankFailedError)):
            group.probe(wait=False)

    on_ranks(2, check)
