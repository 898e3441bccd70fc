"""Python objects between real processes."""

import threading
import tracemalloc

import numpy as np
import pytest

import ringway
from ringway.units import KiB, MiB
from tests.support.ranks import on_ranks, pattern


def samples(seed):
    """Objects with no buffer, with small ones, and with ones that are sent out of band."""
    return [
        None,
        {"seed": seed, "text": "é" * (seed * 100_000)},
        bytes([seed]) * MiB,
        [pattern(size, seed) for size in (0, 64 * KiB - 1, 64 * KiB, (seed + 1) * MiB)],
        np.asfortranarray(pattern(MiB, seed).reshape(512, -1)),
        pattern(MiB, seed)[::3],
        [pattern(70 * KiB, seed + i) for i in range(20 * seed)],
    ]


def same(got, expected):
    if isinstance(expected, list):
        return len(got) == len(expected) and all(map(same, got, expected))
    if isinstance(expected, np.ndarray):
        return got.flags.writeable and np.array_equal(got, expected)
    return got == expected


def sent_with_wildcards_in_order(world):
    for tag, obj in enumerate(samples(world.rank)):
        world.send_object(obj, 0, tag)
    if world.rank == 0:
        left = [list(enumerate(samples(rank))) for rank in range(world.size)]
        while any(left):
            obj, status = world.recv_object(status=True)
            tag, expected = left[status.source].pop(0)
            assert status.tag == tag
            assert same(obj, expected)


def picked_by_tag(world):
    for tag in (1, 2):
        world.send_object(pattern(MiB, tag), world.rank, tag)
    for tag in (2, 1):
        obj, status = world.recv_object(tag=tag, status=True)
        assert same(obj, pattern(MiB, tag))
        assert MiB < status.nbytes < MiB + KiB


def in_collectives(world):
    everyones = [samples(rank) for rank in range(world.size)]
    for i, objs in enumerate(map(list, zip(*everyones, strict=True))):
        root, own = i % world.size, objs[world.rank]
        is_root = world.rank == root
        assert same(world.broadcast_object(own, root), objs[root])
        assert same(world.allgather_object(own), objs)
        assert same(world.gather_object(own, root), objs if is_root else None)
        assert same(world.scatter_object(objs if is_root else None, root), own)


def apart_from_arrays(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    x = bytearray(1000)
    receive = world.irecv(x)
    world.send_object("object", after)
    assert world.recv_object() == "object"
    assert receive.cancel()
    world.barrier()
    world.send(b"array", after)
    world.send_object("second", after)
    assert world.recv_object() == "second"
    assert world.recv(x) == (before, 0, 5)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def errors_leave_the_group_usable(world):
    after = (world.rank + 1) % world.size
    with pytest.raises(TypeError, match="pickle"):
        world.send_object([pattern(MiB), threading.Lock()], after)
    with pytest.raises(TypeError, match="Group"):
        world.send_object(world, after)
    with pytest.raises(ValueError, match="root="):
        world.broadcast_object(1, world.size)
    world.send_object([Unloadable(), pattern(MiB)], world.rank)
    with pytest.raises(ValueError, match="not a number"):
        world.recv_object(world.rank)
    assert world.allgather_object(world.rank) == list(range(world.size))


def with_no_importable_name(world):
    rank = world.rank
    gathered = world.allgather_object((pattern(MiB, rank), lambda: rank))
    for rank, (array, function) in enumerate(gathered):
        assert same(array, pattern(MiB, rank))
        assert function() == rank


@pytest.mark.parametrize("n", [1, 3])
def test_objects(n):
    on_ranks(
        n,
        sent_with_wildcards_in_order,
        picked_by_tag,
        in_collectives,
        apart_from_arrays,
        errors_leave_the_group_usable,
        with_no_importable_name,
    )


def test_large_buffers_are_not_copied():
    size = 32 * MiB

    def check(world):
        obj = {"weights": pattern(size)}
        calls = [  # and how many arrays each rank gets
            (lambda: world.recv_object() if world.rank else world.send_object(obj, 1), (0, 1)),
            (lambda: world.broadcast_object(obj), (0, 1)),
            (lambda: world.scatter_object([obj, obj]), (0, 1)),
            (lambda: world.gather_object(obj), (1, 0)),
            (lambda: world.allgather_object(obj), (1, 1)),
        ]
        tracemalloc.start()
        for call, arrays in calls:
            tracemalloc.reset_peak()
            call()
            assert round(tracemalloc.get_traced_memory()[1] / size, 1) == arrays[world.rank]

    on_ranks(2, check)


def test_a_root_that_is_refused_does_not_hang_the_others():
    def check(world):
        for error, call in [
            (TypeError, lambda group: group.broadcast_object(threading.Lock())),
            (ValueError, lambda group: group.scatter_object([1, 2, 3])),
            (TypeError, lambda group: group.scatter_object({0: "a", 1: "b"})),
        ]:
            group = world.split(0)
            with pytest.raises(ringway.MismatchError if world.rank else error):
                call(group)
            if world.rank == 0:
                with pytest.raises(ringway.MismatchError):
                    group.barrier()

    on_ranks(2, check)
