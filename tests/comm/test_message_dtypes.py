"""A message is received only as the dtype that was sent, or as raw bytes."""

import ctypes
import itertools
import re

import numpy as np
import pytest

import ringway
from ringway.units import KiB, MiB
from tests.support.dtype_lists import DTYPES
from tests.support.ranks import on_ranks

POINT = np.dtype([("x", "f4"), ("y", "f4")])
OPAQUE = [
    *map(np.dtype, ["U2", "S8", "M8[s]", "M8[ms]", "m8[s]", np.longdouble]),
    *(POINT, np.dtype([("x", "f4"), ("y", "i4")])),
]
TYPED = [dtype for dtype in [*DTYPES, *OPAQUE] if dtype != np.uint8]


def ones(dtype, nbytes=48):
    return np.ones(nbytes // np.dtype(dtype).itemsize, dtype)


def every_pair_of_dtypes(world):
    for sent, wanted in itertools.product(TYPED, TYPED):
        if world.rank == 0:
            world.send(ones(sent), 1, 3)
            continue
        got = np.zeros(48, np.uint8)
        if sent != wanted:
            words = f"rank 0 with tag 3 has dtype {sent}, but the buffer has dtype {wanted}\n"
            with pytest.raises(ringway.MessageMismatchError, match=re.escape(words)):
                world.recv(got.view(wanted), 0)
            assert not got.any()
        assert world.recv(got.view(sent), 0) == (0, 3, 48)
        assert (got.view(sent) == ones(sent)).all()


def every_way_of_arriving(world):
    for nbytes, source, dtype in itertools.product(
        (8, 100 * KiB, 4 * MiB), (world.rank, 1 - world.rank), (np.float32, POINT)
    ):
        wrong = np.zeros(nbytes // 4, np.int32)
        early = world.irecv(wrong, source)
        world.barrier()
        send = world.isend(ones(dtype, nbytes), source)
        for receive in (early, world.irecv(wrong[::-1], source)):
            with pytest.raises(ringway.MessageMismatchError, match="buffer has dtype int32"):
                receive.wait()
        send.wait()  # The receiver's mistake does not block the sender.
        world.recv(got := np.zeros_like(ones(dtype, nbytes)), source)
        assert (got == ones(dtype, nbytes)).all()
        assert not wrong.any()


def the_dtype_is_named_before_the_length(world):
    other = 1 - world.rank
    with pytest.raises(ringway.MessageMismatchError, match=r"float64, but .* float32"):
        world.sendrecv(np.ones(3), other, np.zeros(3, np.float32), other)
    world.recv(np.zeros(3), other)


def raw_bytes_match_anything(world):
    other = 1 - world.rank
    for dtype in (np.float32, POINT):
        typed = ones(dtype)
        for raw in (
            bytearray(48),
            np.zeros(48, np.uint8),
            np.zeros(2, "V24"),
            ctypes.create_string_buffer(48),
        ):
            world.sendrecv(typed, other, raw, other)
            assert bytes(raw) == typed.tobytes()
            world.sendrecv(raw, other, back := np.zeros_like(typed), other)
            assert (back == typed).all()


def the_same_values_in_another_form_match(world):
    other = 1 - world.rank
    for sent, wanted in [
        (ones(">f8"), np.zeros(6)),
        (ones(np.longlong), np.zeros(6, np.int64)),
        (ones(POINT).view(np.recarray), np.zeros(6, POINT.newbyteorder())),
    ]:
        world.sendrecv(sent, other, wanted, other)
        assert wanted.tolist() == sent.tolist()


def an_empty_message_matches_any_dtype(world):
    other = 1 - world.rank
    assert world.sendrecv(np.array([]), other, np.zeros(3, np.int32), other).nbytes == 0


def long_names_that_differ_only_at_the_end(world):
    fields = [(f"field{number}", "f4") for number in range(500)]
    sent, wanted = np.dtype([*fields, ("last", "f4")]), np.dtype([*fields, ("last", "i4")])
    other = 1 - world.rank
    with pytest.raises(ringway.MessageMismatchError):
        world.sendrecv(np.ones(1, sent), other, np.zeros(1, wanted), other)
    world.recv(got := np.zeros(1, sent), other)
    assert got == np.ones(1, sent)


def messages_that_wait_keep_their_own_dtypes(world):
    with world.split(0) as twin:
        for tag, dtype in enumerate(OPAQUE):
            (twin if tag % 2 else world).send(ones(dtype), 1 - world.rank, tag)
        for tag, dtype in reversed(list(enumerate(OPAQUE))):
            got = np.zeros_like(ones(dtype))
            (twin if tag % 2 else world).recv(got, tag=tag)
            assert (got == ones(dtype)).all()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_dtypes_of_messages(transport):
    on_ranks(
        2,
        every_pair_of_dtypes,
        every_way_of_arriving,
        the_dtype_is_named_before_the_length,
        raw_bytes_match_anything,
        the_same_values_in_another_form_match,
        an_empty_message_matches_any_dtype,
        long_names_that_differ_only_at_the_end,
        messages_that_wait_keep_their_own_dtypes,
        transport=transport,
    )
