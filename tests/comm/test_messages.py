"""Tagged messages between real processes."""

import array
import time

import numpy as np
import pytest

import ringway
from ringway.units import KiB, MiB
from tests.support import forkserver
from tests.support.ranks import memory, on_ranks, pattern

SMALL = {"buffer_memory": "1MiB", "eager_limit": "4KiB", "single_copy_limit": "32KiB"}


def tags_pick_their_message(world):
    if world.rank == 0:
        for tag in (5, 0, 2**31 - 1):
            world.send(tag, 1, tag)
    elif world.rank == 1:
        x = np.zeros(2, np.int64)
        for tag in (2**31 - 1, 0, 5):
            assert world.recv(x, 0, tag) == ringway.Status(source=0, tag=tag, nbytes=8)
            assert x.tolist() == [tag, 0]


def wildcards_keep_each_senders_order(world):
    sizes = [8, 300 * KiB, 0, 5 * KiB, 2 * MiB, 100] * 5
    if world.rank > 0:
        sends = [
            world.isend(pattern(n, world.rank + i), 0, tag=100 - i) for i, n in enumerate(sizes)
        ]
        assert [send.wait() for send in sends] == [None] * len(sizes)
        return
    seen = [0] * world.size
    x = np.empty(max(sizes), np.uint8)
    for _ in range(len(sizes) * (world.size - 1)):
        source, tag, nbytes = world.recv(x)
        i = seen[source]
        assert (tag, nbytes) == (100 - i, sizes[i])
        assert np.array_equal(x[:nbytes], pattern(nbytes, source + i))
        seen[source] += 1


def receives_match_in_the_order_of_their_posting(world):
    wanted = [(None, None), (1, 7), (None, 7), (1, None), (1, 7), (None, None)]
    buffers = np.full((len(wanted), 1), -1)
    if world.rank == 0:
        receives = [
            world.irecv(buffer, *want) for buffer, want in zip(buffers, wanted, strict=True)
        ]
    world.barrier()
    if world.rank == 1:
        for i in range(len(wanted)):
            world.send(i, 0, 7)
    elif world.rank == 0:
        assert [receive.wait() for receive in receives] == [(1, 7, 8)] * len(wanted)
        assert buffers.ravel().tolist() == list(range(len(wanted)))


def one_wildcard_leaves_the_other_half_exact(world):
    if world.rank > 0:
        world.send(world.rank, 0, 1)
        world.send(world.rank, 0, 10 + world.rank)
    world.barrier()
    if world.rank == 0:
        x = np.zeros(1, np.int64)
        assert world.recv(x, None, 12) == (2, 12, 8)
        assert [world.recv(x, 1).tag, world.recv(x, 1).tag] == [1, 11]
        assert world.recv(x) == (2, 1, 8)


def test_matching():
    on_ranks(
        3,
        tags_pick_their_message,
        wildcards_keep_each_senders_order,
        receives_match_in_the_order_of_their_posting,
        one_wildcard_leaves_the_other_half_exact,
    )


def to_oneself(world):
    me = world.rank
    for size in (0, 1, 5 * KiB, 5 * MiB):
        sent, got = pattern(size, size), np.zeros((4, size), np.uint8)
        scratch = sent.copy()
        world.send(scratch, me, 1)
        scratch[:] = 0
        assert world.recv(got[0]) == (me, 1, size)
        receive = world.irecv(got[1], me)
        world.send(sent, me, 2)
        assert receive.wait() == (me, 2, size)
        send = world.isend(sent, me, 3)
        assert world.recv(got[2], me, 3) == (me, 3, size)
        send.wait()
        assert world.sendrecv(sent, me, got[3], me, 4) == (me, 4, size)
        assert (got == sent).all()


def a_ring_of_sendrecv_in_one_buffer(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for size in (8, 100 * KiB, 8 * MiB):
        x = pattern(size, world.rank)
        assert world.sendrecv(x, after, x, before) == (before, 0, size)
        assert np.array_equal(x, pattern(size, before))


def any_buffer_will_do(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    text = bytearray(b".......")
    world.sendrecv(b"hello", after, text, before)
    assert text == b"hello.."
    numbers = array.array("d", [0, 0])
    world.sendrecv(array.array("d", [1.5, 2.5]), after, memoryview(numbers), before)
    assert numbers.tolist() == [1.5, 2.5]
    strided = np.full(8, -1)
    world.sendrecv(np.arange(6)[::-2], after, strided[::2], before)
    assert strided.tolist() == [5, -1, 3, -1, 1, -1, -1, -1]


def wrong_arguments_harm_nothing(world):
    x = np.zeros(1)
    for error, text, call in [
        (ValueError, "dest=", lambda: world.send(x, world.size)),
        (ValueError, "dest=-1", lambda: world.isend(x, -1)),
        (TypeError, "dest", lambda: world.send(x, None)),
        (ValueError, "source=-1", lambda: world.recv(x, -1)),
        (ValueError, "tag=-1", lambda: world.recv(x, 0, -1)),
        (ValueError, "tag=", lambda: world.send(x, 0, 2**31)),
        (TypeError, "tag", lambda: world.send(x, 0, 1.0)),
        (TypeError, "not list.*_object", lambda: world.send([1], 0)),
        (ValueError, "read-only", lambda: world.recv(b"12345678")),
        (TypeError, "number", lambda: world.irecv(1.0)),
        (ValueError, "source=", lambda: world.sendrecv(x, 0, x, world.size)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert world.irecv(x).cancel(), "a refused call has sent something"


@pytest.mark.parametrize("n", [1, 3])
def test_oneself_rings_and_buffers(n):
    on_ranks(
        n,
        to_oneself,
        a_ring_of_sendrecv_in_one_buffer,
        any_buffer_will_do,
        wrong_arguments_harm_nothing,
    )


def every_size_by_every_path(world):
    sizes = [0, 1, *(2**power + step for power in range(3, 23) for step in (-1, 0, 1))]
    for size in sizes:
        sent = pattern(size, size)
        got = np.full((4, size + 16), 0xEE, np.uint8)
        targets = got[:, 3:-3]
        if world.rank == 0:
            world.barrier()
            world.send(sent, 1)  # the receive comes first
            world.isend(sent, 1).wait()
            send = world.isend(sent, 1)  # the message comes first
            world.barrier()
            send.wait()
            world.send(sent, 1)  # they race
        else:
            receives = [world.irecv(row, 0) for row in targets[:2]]
            world.barrier()
            world.barrier()
            statuses = [receive.wait() for receive in receives]
            statuses += [world.recv(row, 0) for row in targets[2:]]
            assert statuses == [(0, 0, size)] * 4
            assert (targets[:, :size] == sent).all(), size
            assert (got[:, :3] == 0xEE).all(), size
            assert (got[:, 3 + size :] == 0xEE).all(), size


def too_long_stays_receivable(world):
    for size in (9, 3 * KiB, 20 * KiB, 200 * KiB, 6 * MiB):
        for receive_first in (True, False):
            sent, short = pattern(size, size), np.zeros(size - 1, np.uint8)
            if world.rank == 0:
                if receive_first:
                    world.barrier()
                    world.send(sent, 1, 4)
                else:
                    send = world.isend(sent, 1, 4)
                    world.barrier()
                    send.wait()
                sent[:] = 0
                send = world.isend(b"next", 1, 4)
                world.barrier()  # so the sender got here with its message unreceived
                send.wait()
                continue
            receive = world.irecv(short, 0) if receive_first else None
            world.barrier()
            with pytest.raises(ValueError, match=rf"rank 0 .* {size} bytes.* {size - 1}$") as error:
                receive.wait() if receive else world.recv(short, 0)
            assert isinstance(error.value, ringway.Error)
            assert not short.any()
            world.barrier()
            got = np.empty(size, np.uint8)
            assert world.recv(got) == (0, 4, size)
            assert np.array_equal(got, sent)
            assert world.recv(got).nbytes == 4


def too_long_is_received_at_once(world):
    """The second receive takes over a transfer that the first one's failure has begun."""
    for size in (3 * KiB, 60 * KiB, 16 * MiB):
        sent, got = pattern(size, size), np.empty(size, np.uint8)
        if world.rank == 0:
            world.send(sent, 1)
            world.isend(sent, 1).wait()
            continue
        for pause in (0, 0.001):
            with pytest.raises(ringway.MessageTooLongError):
                world.recv(got[:8])
            time.sleep(pause)
            got[:] = 0
            world.recv(got)
            assert np.array_equal(got, sent)


@pytest.mark.parametrize(
    "settings",
    [{}, SMALL, {"single_copy_limit": 0, "inline_limit": 0}, {"eager_limit": 0}],
    ids=["default", "small", "no single copy", "never eager"],
)
def test_sizes_around_the_limits(settings):
    on_ranks(
        2,
        every_size_by_every_path,
        too_long_stays_receivable,
        too_long_is_received_at_once,
        spawn=forkserver.spawn if settings else ringway.spawn,
        **settings,
    )


def a_flood_is_bounded_and_blocks_nothing_else(world):
    count, size = 20_000, 16 * KiB  # 312 MiB from each sender
    source = pattern(size + count)
    before = memory("VmHWM")
    world.barrier()
    if world.rank > 0:
        flood = [world.isend(source[i : i + size], 0, 1) for i in range(count)]
        world.send(pattern(MiB), 0, 2)
        world.send(b"small", 0, 3)
        world.send_object("object", 0, 1)
    else:
        x = np.empty(MiB, np.uint8)
        for sender in range(1, world.size):
            assert world.recv(x, sender, 2).nbytes == MiB
            assert world.recv(x, sender, 3).nbytes == 5
            assert world.recv_object(sender) == "object"
    assert (world.allreduce(np.ones(MiB // 4)) == world.size).all()
    if world.rank > 0:
        for send in flood:
            send.wait()
        return
    assert memory("VmHWM") - before < 80 * MiB
    for sender in reversed(range(1, world.size)):
        for i in range(count):
            assert world.recv(x, sender, 1).nbytes == size
            assert x[:size].tobytes() == source[i : i + size].tobytes()


def a_blocking_flood_waits_for_its_receiver(world):
    count, x = 20_000, np.zeros(2 * KiB, np.int64)
    before = memory("RssAnon")
    if world.rank == 1:
        for i in range(count):
            x[:] = i
            world.send(x, 0)
    elif world.rank == 0:
        time.sleep(0.5)
        assert memory("RssAnon") - before < 16 * MiB
        for i in range(count):
            world.recv(x, 1)
            assert x[0] == x[-1] == i


@pytest.mark.parametrize(
    "check", [a_flood_is_bounded_and_blocks_nothing_else, a_blocking_flood_waits_for_its_receiver]
)
def test_floods(check):
    on_ranks(3, check, buffer_memory="16MiB")


def test_what_a_rank_sent_outlives_it():
    def run(world):
        if world.rank == 0:
            world.send(b"small", 1)
            world.isend(pattern(4 * MiB), 1)
            return None
        time.sleep(0.5)
        x = np.empty(4 * MiB, np.uint8)
        sizes = [world.recv(x).nbytes, world.recv(x).nbytes]
        assert np.array_equal(x, pattern(4 * MiB))
        with pytest.raises(ringway.RankFailedError, match="rank 0"):
            world.recv(x)
        return sizes

    assert ringway.spawn(run, 2, timeout=60) == [None, [5, 4 * MiB]]
