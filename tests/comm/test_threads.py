"""Several threads of one rank in ringway at once."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ringway
from ringway.units import KiB, MiB
from tests.support.ranks import TIMEOUT, on_ranks, pattern

SIZES = [1, 100, 5 * KiB, 100 * KiB, 8, MiB]


def at_once(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def waits_release_the_gil(world):
    """Each wait ends only if another thread of the same rank runs."""
    with world.split(0) as group:
        for wait in (group.barrier, lambda: group.allreduce(1), lambda: group.ibarrier().wait()):
            if world.rank == 0:
                at_once(wait, lambda: (time.sleep(0.02), world.send(b"go", 1)))
                continue
            if world.rank == 1:
                assert world.recv(bytearray(2)) == (0, 0, 2)
            wait()


def a_group_for_each_thread(world):
    def work(group, offset):
        with group:
            for i in range(60):
                x = np.full(SIZES[i % 6] // 4 + 1, world.rank + offset + i)
                assert (group.allreduce(x) == sum(group.members) + group.size * (offset + i)).all()
                if i % 10 == 0:
                    with group.split(0) as child:
                        assert child.allgather_object(world.rank) == list(group.members)

    groups = [world.split(0), world.split(0, -world.rank), world.split(world.rank % 2)]
    at_once(*(partial(work, group, 1000 * i) for i, group in enumerate(groups)))


def messages_and_collectives_on_one_group(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size

    def send(tag):
        for i, size in enumerate(SIZES * 10):
            world.send(pattern(size, tag + i), after, tag)
            world.send_object((i, pattern(size, tag)), after, tag)

    def receive(tag):
        x = np.empty(MiB, np.uint8)
        for i, size in enumerate(SIZES * 10):
            assert world.irecv(x, before, tag).wait().nbytes == size
            assert np.array_equal(x[:size], pattern(size, tag + i))
            number, array = world.recv_object(None, tag)
            assert number == i
            assert np.array_equal(array, pattern(size, tag))

    def reduce():
        for i in range(200):
            assert world.allreduce(i) == i * world.size

    at_once(reduce, *(partial(work, tag) for work in (send, receive) for tag in (100, 200)))


def each_message_reaches_one_thread(world):
    def receive():
        return [world.recv_object() for _ in range(50)]

    def send(first):
        for i in range(first, first + 100):
            world.send_object(np.full(10_000, i), (world.rank + 1) % world.size)

    *received, _, _ = at_once(*[receive] * 4, partial(send, 0), partial(send, 100))
    arrays = [array for some in received for array in some]
    assert sorted(array[0] for array in arrays) == list(range(200))
    assert all((array == array[0]).all() for array in arrays)


def many_wait_for_one_request(world):
    receive = world.irecv(np.zeros(4)[::2], world.rank)

    async def wait():
        async with asyncio.timeout(TIMEOUT / 4):
            return await receive

    def in_a_loop():
        return asyncio.run(wait())

    def send():
        time.sleep(0.1)
        world.send(np.ones(2), world.rank)

    *statuses, _ = at_once(receive.wait, receive.wait, in_a_loop, in_a_loop, send)
    assert statuses == [(world.rank, 0, 16)] * 4


def another_thread_ends_a_wait(world):
    group = world.split(world.rank)
    receive = world.irecv(bytearray(1))

    def wait(error, text, call):
        with pytest.raises(error, match=text):
            call()

    at_once(
        partial(wait, ringway.Error, "cancelled", receive.wait),
        partial(wait, ValueError, "closed", group.recv_object),
        lambda: (time.sleep(0.1), receive.cancel(), group.close()),
    )


@pytest.mark.parametrize("n", [2, 3])
def test_threads(n):
    on_ranks(
        n,
        waits_release_the_gil,
        a_group_for_each_thread,
        messages_and_collectives_on_one_group,
        each_message_reaches_one_thread,
        another_thread_ends_a_wait,
        many_wait_for_one_request,
    )


def test_a_waiting_daemon_thread_does_not_disturb_the_exit(capsys):
    def run(world):
        threading.Thread(target=world.recv_object, args=[world.rank], daemon=True).start()
        time.sleep(0.1)
        return world.allreduce(1)

    assert ringway.spawn(run, 2) == [2, 2]
    assert capsys.readouterr().err == ""
