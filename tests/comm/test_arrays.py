"""Any array gives NumPy's result, and any other argument gets an error that names it."""

import array
import ctypes
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.oracles.numpy_collectives import (
    COLLECTIVES,
    COUNTED,
    LAYOUTS,
    MOVING,
    Call,
    Placed,
    assert_same,
    check_all,
    ops_of,
    variants,
)
from tests.support import forkserver
from tests.support.dtype_lists import DTYPES, HALVES

ONLY_MOVED = [
    np.dtype(spec)
    for spec in (
        *("datetime64[ns]", "timedelta64[s]", "S5", "V3", ml_dtypes.float8_e4m3fn),
        [("id", "i4"), ("position", "f8", (3,)), ("alive", "u1")],
    )
]


def test_every_layout_on_all_ranks_and_on_only_one():
    calls = []
    for layout in LAYOUTS:
        for layouts in [(layout,), ("plain", layout, "plain")]:
            for outs in [(None,), layouts[1:] + layouts[:1]]:
                for rows, row in [(4, (3, 5)), (0, (2,))]:
                    calls += variants(roots=[0, 1], rows=rows, row=row, layouts=layouts, outs=outs)
        for dtype in (*HALVES, np.dtype(np.complex128)):
            calls += variants(rows=2500, row=(3,), dtype=dtype, layouts=(layout,))
        whole = [name for name in COLLECTIVES if name not in ("reduce_scatter", *MOVING[-2:])]
        calls += variants(whole, rows=None, layouts=(layout,), outs=(None, layout))
    forkserver.spawn(check_all, 3, calls)


def test_dtypes_that_are_only_moved():
    calls = [
        call
        for dtype in ONLY_MOVED
        for rows in (0, 3, 5000)
        for layouts in [("plain",), ("strided", "fortran", "unaligned")]
        for call in variants(MOVING, [1], rows=rows, row=(2,), dtype=dtype, layouts=layouts)
    ]
    calls += variants(MOVING, dtype=ONLY_MOVED[0], layouts=("swapped", "plain"))
    forkserver.spawn(check_all, 3, calls, segment_size=1024)


def test_records_whatever_their_byte_order_and_the_fields_outside_a_view():
    def move_records(world):
        rank = world.rank
        order = "<>"[rank]
        table = np.zeros(4, [("a", f"{order}i4"), ("b", f"{order}f8"), ("c", f"{order}U2")])
        table[:] = (rank + 1, rank + 0.5, f"r{rank}")
        assert world.allgather(table)[:, 0].tolist() == [(1, 0.5, "r0"), (2, 1.5, "r1")]
        world.broadcast(table[["a", "c"]], root=1)
        assert table.tolist() == [(2, rank + 0.5, "r1")] * 4

        points = np.full(2, rank + 1, [("position", f"{order}f4", (3,))])
        assert world.broadcast(points, root=1)["position"].tolist() == [[2, 2, 2]] * 2

        nested = np.zeros(2, [("inner", table[["a", "c"]].dtype, (2,))])
        nested.view(table.dtype)["b"] = rank
        world.broadcast(nested, root=1)
        assert nested.view(table.dtype)["b"].tolist() == [rank] * 4

    forkserver.spawn(move_records, 2)


@pytest.mark.parametrize("given_settings", [{}, {"algorithm": "ring"}], ids=str)
def test_out_may_overlap_x(given_settings):
    def check(world):
        names = [name for name in COLLECTIVES if name != "broadcast"]
        for call in [*variants(names, [1], rows=2), *variants(names, [1], rows=70_001)]:
            counts = call.counts(world.size)
            inputs = [call.input(rank, counts) for rank in range(world.size)]
            own, expected = inputs[world.rank], call.result(world.rank, inputs, counts)
            shape = own.shape if expected is None else expected.shape
            before = sum(counts[0][: world.rank])  # where MPI's in-place calls have their part
            for shift, step in [(0, 1), (1, 1), (-1, 1), (before, 1), (-before, 1), (0, -1)]:
                memory = np.zeros(9 * call.rows, own.dtype)
                x = memory[3 * call.rows :][: own.size]
                out = memory[3 * call.rows + shift :][: np.prod(shape)][::step].reshape(shape)
                x[:] = own
                got = call.make(world, x, out, counts)
                if expected is None:
                    assert_same(x, own)
                else:
                    assert got is out
                    assert_same(out, expected)
        x = np.arange(3) + world.rank
        assert_same(world.allreduce(x, out=x), np.array([3, 6, 9]))

    forkserver.spawn(check, 3, **given_settings)


def test_the_buffer_protocol():
    def use_buffers(world):
        rank = world.rank
        own, total = [1 + rank, 2, 3 * rank, 4], [3, 4, 3, 8]
        for x in (
            bytearray(own),
            array.array("d", own),
            array.array("q", own),
            memoryview(array.array("h", own)),
            memoryview(bytearray(np.repeat(own, 2).tolist()))[::2],
            (ctypes.c_float * 4)(*own),
            (ctypes.c_int32.__ctype_be__ * 4)(*own),
        ):
            assert world.allgather(x).tolist() == [[1, 2, 0, 4], [2, 2, 3, 4]]
            assert world.allreduce(x) is x
            assert list(x) == total

        text = bytearray(5) if rank else b"hello"
        assert world.broadcast(text) is text
        assert text == b"hello"
        out = bytearray(4)
        assert world.allgather(b"abcd"[2 * rank :][:2], out=out) is out
        assert out == b"abcd"
        out.extend(b"e")  # This raises BufferError if the call still holds the buffer.
        assert world.allreduce(bytearray()) == b""

        frozen = np.array(own)
        frozen.flags.writeable = False
        assert world.allreduce(frozen, out=np.empty(4, np.longlong)).tolist() == total
        assert world.allgather(np.broadcast_to(rank, 2)).tolist() == [[0, 0], [1, 1]]
        assert world.broadcast(np.empty(4, int) if rank else frozen).tolist() == [1, 2, 0, 4]

        # Axes that interleave, although no two elements share memory.
        memory = np.arange(8) + rank
        world.allreduce(np.lib.stride_tricks.as_strided(memory, (3, 2), (16, 24)))
        assert memory.tolist() == [1, 1 + rank, 5, 7, 9, 11, 6 + rank, 15]

    forkserver.spawn(use_buffers, 2)


def test_torch_tensors():
    def use_tensors(world):
        import torch

        rank = world.rank
        for name in ("float32", "bfloat16", "float16", "int64", "complex64", "bool"):
            inputs = torch.randint(9, (2, 4, 6), generator=torch.manual_seed(0))
            inputs = inputs.to(getattr(torch, name))
            for index in (np.s_[:], np.s_[1::2, ::3], np.s_[:, 2], np.s_[1, 1], np.s_[:0]):
                whole, expected = inputs[rank].clone(), inputs[rank].clone()
                expected[index] = (inputs[0] + inputs[1])[index]
                x = whole[index]
                assert world.allreduce(x) is x
                assert torch.equal(whole, expected)
            out = torch.empty_like(inputs).mT
            assert world.allgather(inputs[rank].T, out=out) is out
            assert torch.equal(out, inputs.mT)
            assert world.allgather(inputs[rank]).dtype.name == name

        mixed = torch.ones(3, dtype=torch.bfloat16) if rank else np.ones(3, ml_dtypes.bfloat16)
        assert world.allreduce(mixed).tolist() == [2, 2, 2]

        for x in (
            torch.ones(2, requires_grad=True),
            torch.ones(2, device="meta"),
            torch.ones(2).to_sparse(),
            torch.ones(1).expand(2),
            torch.ones(2, dtype=torch.complex64).conj(),
            torch.ones(2, dtype=torch.complex64).conj().imag,
        ):
            with pytest.raises((TypeError, ValueError), match=r"^x "):
                world.allreduce(x)
        assert world.allreduce(1) == 2

    forkserver.spawn(use_tensors, 2, preload=["torch"])


def wrong_calls(world):
    """For a world of two, yield the error, the argument that it names, and the call."""
    x, frozen, rank = np.ones(4), np.frombuffer(bytes(32)), world.rank
    on_gpu = SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=None, device="cuda:0")

    # Each rank is its own root, so all ranks get the same error.
    sizes = {"allgather": 8, "gather": 8, "scatter": 2, "reduce_scatter": 2}
    for name in (name for name in COLLECTIVES if name != "exscan"):
        right = {"x": x} | ({"out": np.ones(2)} if name == "scatter" else {})
        if name in ("reduce", "broadcast", "gather", "scatter"):
            right["root"] = rank
        length = sizes.get(name, 4)
        out = np.ones(length)
        not_arrays = [
            *([1.0, 2.0], "text", {}, x.astype(object), np.zeros(4, [("field", object)])),
            *(np.array(["a"] * 4, "T"), on_gpu, SimpleNamespace(__cuda_array_interface__={})),
        ]
        wrong = [(TypeError, "x", value) for value in (None, *not_arrays)]
        if name in (*MOVING, "reduce_scatter"):  # the other reductions take larger integers
            wrong += [(ValueError, "x", 2**63)]
        if "root" in right:
            wrong += [(ValueError, "root", value) for value in (-1, 2, 2**32, 2**70)]
            wrong += [(TypeError, "root", value) for value in (None, 0.0, "0")]
        if name not in MOVING:
            wrong += [(ValueError, "op", value) for value in ("average", "SUM", "")]
            wrong += [(TypeError, "op", value) for value in (None, 0, np.add, "xor")]
            wrong += [(TypeError, "x", np.zeros(4, dtype)) for dtype in ONLY_MOVED]
            for dtype in (int, bool):
                yield TypeError, "op", name, right | {"x": x.astype(dtype), "op": "mean"}
        if name != "broadcast":
            wrong += [(TypeError, "out", value) for value in (1.0, *not_arrays)]
            wrong += [(TypeError, "out", out.astype(dtype)) for dtype in (np.float32, np.int64)]
            wrong += [(ValueError, "out", np.ones(length + more)) for more in (-1, 1)]
            wrong += [(ValueError, "out", np.frombuffer(out.tobytes()))]
            wrong += [(ValueError, "out", np.lib.stride_tricks.as_strided(out, strides=(0,)))]
        if name in ("allreduce", "reduce", "scan"):
            wrong += [(ValueError, "out", out.reshape(2, 2))]
            wrong += [(ValueError, "x", value) for value in (frozen, b"bytes")]
        if name in ("scatter", "reduce_scatter", "alltoall"):
            wrong += [(ValueError, "x", value) for value in (np.ones(3), np.ones(()), 1.0)]
        if name in COUNTED:
            for counts in ("send_counts", "recv_counts") if name == "alltoall" else ("counts",):
                wrong += [(TypeError, counts, value) for value in (2, [2.0, 2.0], "22")]
                wrong += [(TypeError, counts, value) for value in ({1, 3}, {1: 2, 3: 2})]
                wrong += [(ValueError, counts, value) for value in ([], [4], [5, -1], [3, 3])]
        for error, argument, value in wrong:
            yield error, argument, name, right | {argument: value}

    yield ValueError, "x", "broadcast", {"x": frozen, "root": 1 - rank}
    yield ValueError, "x", "allgather", {"x": 1.0, "counts": [1, 1]}
    yield ValueError, "out", "scatter", {"x": None, "root": 1 - rank, "out": frozen}
    yield TypeError, "out", "scatter", {"x": x, "out": None}
    yield TypeError, "out", "scatter", {"x": x}
    yield TypeError, "x", "allreduce", {}
    yield TypeError, "root", "allreduce", {"x": x, "root": 0}
    for error, out in [(ValueError, frozen), (TypeError, np.ones(4, int))]:
        yield error, "out", "alltoall", {"x": x, "send_counts": [2, 2], "out": out}
    for huge in (2**62, 2**64):
        counts = [2 if peer == rank else huge for peer in range(2)]
        yield ValueError, "counts", "allgather", {"x": x[:2], "counts": counts}
        yield ValueError, "recv_counts", "alltoall", {"x": x, "recv_counts": counts}


def test_a_wrong_argument_is_named_and_the_group_still_works():
    def call_wrongly(world):
        for turn, (error, argument, name, keywords) in enumerate(wrong_calls(world)):
            try:
                with pytest.raises(error, match=rf"\b{re.escape(argument)}\b"):
                    getattr(world, name)(**keywords)
                assert world.allreduce(turn + world.rank) == 2 * turn + 1
            except (Exception, pytest.fail.Exception) as failure:
                raise AssertionError(f"{name} with {keywords}: {failure!r}") from failure

    forkserver.spawn(call_wrongly, 2)


SEGMENT = 1024


@st.composite
def calls(draw, size):
    name = draw(st.sampled_from(COLLECTIVES))
    dtype = draw(st.sampled_from(DTYPES + (ONLY_MOVED if name in MOVING else [])))
    if draw(st.booleans()):
        rows, *row = draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    else:  # next to the end of a segment, of the whole array or of each rank's block
        nbytes = draw(st.sampled_from([SEGMENT // size, SEGMENT // 2, SEGMENT, SEGMENT * size]))
        segments = draw(st.integers(1, 5))
        rows, row = nbytes * segments // dtype.itemsize + draw(st.integers(-2, 2)), []
    layouts = st.sampled_from([*LAYOUTS[:-1], "swapped" if dtype in DTYPES else "plain"])
    return Call(
        name,
        rows,
        tuple(row),
        dtype,
        op="sum" if name in MOVING else draw(st.sampled_from(ops_of(dtype))),
        root=draw(st.integers(0, size - 1)),
        uneven=name in COUNTED and draw(st.booleans()),
        layouts=tuple(draw(st.lists(layouts, min_size=1, max_size=size))),
        outs=tuple(draw(st.lists(st.none() | layouts, min_size=1, max_size=size))),
    )


@pytest.mark.parametrize(
    ("size", "algorithm"),
    [(2, "auto"), (3, "sliced"), (3, "ring"), (4, "pipeline"), (5, "recursive-halving")],
)
def test_drawn_shapes_strides_dtypes_and_segment_boundaries(size, algorithm):
    """The examples are drawn first, so that all ranks have the same and one job runs them."""
    drawn = []

    @settings(
        max_examples=200,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(calls(size))
    def collect(call):
        drawn.append(call)

    collect()
    forkserver.spawn(check_all, size, drawn, algorithm=algorithm, segment_size=SEGMENT)


def test_the_reference_notices_a_write_outside_a_view():
    placed = Placed(np.arange(1, 5, dtype=np.int32), "strided")
    np.lib.stride_tricks.as_strided(placed.array, strides=(4,))[1] = 0
    with pytest.raises(AssertionError, match="was written"):
        placed.assert_unchanged_outside()
