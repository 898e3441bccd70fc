"""Describes a collective call as data, and checks its result against NumPy.

Every rank computes all ranks' inputs by itself, so no check relies on the calls that it tests.
Ranks import this module, so it does not import pytest or ml_dtypes, which are slow to load.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

FLOAT16, FLOAT32, UINT32 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.uint32)

UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

REDUCING = ("allreduce", "reduce", "scan", "exscan", "reduce_scatter")
MOVING = ("broadcast", "allgather", "gather", "scatter", "alltoall")
COLLECTIVES = REDUCING + MOVING
ROOTED = ("reduce", "broadcast", "gather", "scatter")
COUNTED = ("reduce_scatter", "allgather", "gather", "scatter", "alltoall")
IN_PLACE = ("allreduce", "reduce", "scan", "exscan", "broadcast")

# A plain array takes the native method. A subclass has the same memory, but goes through Python.
PATHS = ("plain", "subclass")
LAYOUTS = (*PATHS, "strided", "reversed", "window", "fortran", "rolled", "unaligned", "swapped")


@cache
def is_half(dtype):
    return dtype.name in ("float16", "bfloat16")


@cache
def is_inexact(dtype):
    return is_half(dtype) or np.issubdtype(dtype, np.inexact)


def ops_of(dtype):
    extra = ("mean",) if is_inexact(dtype) else ("and", "or", "xor")
    return ("sum", "prod", "min", "max", *extra)


PERIOD = 20_011  # a prime, so that data shifted by whole segments or blocks never matches


@cache
def pool(dtype, op):
    """Return random values.

    Floats are small whole numbers, so every order of reducing them is exact in float32. They are
    still large enough that half precision has to round.
    """
    random = np.random.default_rng(0)
    if dtype.kind == "b":
        return random.random(PERIOD) < (0.8 if op in ("and", "min", "prod") else 0.3)
    if not is_inexact(dtype):
        array = np.ndarray(PERIOD, dtype, bytearray(random.bytes(PERIOD * dtype.itemsize)))
        if op == "prod":
            array |= 1  # Else wrapped products would soon be zero.
        return array
    limit = 3 if op == "prod" else 2000
    parts = random.integers(-limit, limit, (2, PERIOD), np.int16)
    parts += parts >= 0  # no zeros, which would hide the other factors of a product
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


@cache
def repeated_pool(dtype, op, count):
    array = np.tile(pool(dtype, op), count)
    array.flags.writeable = False
    return array


def values(seed, shape, dtype, op="sum"):
    """Return a view of the repeated pool, from an offset that `seed` chooses."""
    start = seed * 7919 % PERIOD
    end = start + math.prod(shape)
    return repeated_pool(dtype, op, 1 << (end // PERIOD).bit_length())[start:end].reshape(shape)


def identity(op, dtype):
    if op in ("min", "max"):
        if dtype.kind in "iu":
            return getattr(np.iinfo(dtype), "max" if op == "min" else "min")
        if dtype.kind == "b":
            return op == "min"
        bound = math.inf if op == "min" else -math.inf
        return complex(bound, bound) if dtype.kind == "c" else bound
    return ~np.zeros((), dtype) if op == "and" else int(op == "prod")


def reduced(arrays, op):
    """NumPy's reduction in rank order. Half precision is rounded once."""
    dtype = arrays[0].dtype
    wide = np.dtype(np.float32) if is_half(dtype) else dtype
    total = np.array(arrays[0], wide)
    with np.errstate(all="ignore"):
        for array in arrays[1:]:
            UFUNCS[op](total, array.astype(wide, copy=False), out=total)
        if op == "mean":
            for part in (total.real, total.imag) if dtype.kind == "c" else (total,):
                part /= len(arrays)
        return total.astype(dtype, copy=False)


def same_bytes(one, other):
    """Compare arrays of one shape and dtype. Large ones go in pieces that fit the cache."""
    if one.nbytes <= 1 << 16:
        return one.tobytes() == other.tobytes()
    one, other, step = one.reshape(-1), other.reshape(-1), (1 << 16) // one.itemsize
    return all(same_bytes(one[n : n + step], other[n : n + step]) for n in range(0, one.size, step))


def assert_same(got, expected):
    """Assert equal shape, dtype and values. Byte order and the kind of NaN or zero may differ."""
    assert got.shape == expected.shape, f"shape {got.shape}, not {expected.shape}"
    if not got.dtype.isnative:
        got = got.astype(got.dtype.newbyteorder("="))
    assert got.dtype == expected.dtype, f"dtype {got.dtype}, not {expected.dtype}"
    if not same_bytes(got, expected):
        assert is_inexact(got.dtype), f"{got!r}, not {expected!r}"
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


class Subclass(np.ndarray):
    pass


class Placed:
    """A copy of `content` with a layout, inside a larger buffer that no call may touch."""

    MARGIN = 64

    def __init__(self, content, layout):
        shape, dtype = content.shape, content.dtype
        axes = list(range(content.ndim))
        fastest_first = {"fortran": axes, "rolled": axes[:1] + axes[:0:-1]}.get(layout, axes[::-1])
        strides, reach = [0] * content.ndim, dtype.itemsize * (2 if layout == "strided" else 1)
        for axis in fastest_first:
            strides[axis] = reach
            reach *= shape[axis] + (3 if layout == "window" else 0)
        if layout == "swapped" and dtype.name != "bfloat16":
            dtype = dtype.newbyteorder()
        self._buffer = np.full(reach + 2 * self.MARGIN, 0xA5, np.uint8)
        offset = self.MARGIN + (layout == "unaligned")
        self._view = np.ndarray(shape, dtype, self._buffer, offset, strides)
        if layout == "reversed" and shape:
            self._view = np.flip(self._view)
        self._view[...] = self._content = content
        self._before = self._buffer.copy()
        self.array = self._view.view(Subclass) if layout == "subclass" else self._view

    def assert_unchanged(self):
        assert same_bytes(self._buffer, self._before), "memory that is no result was written"

    def assert_unchanged_outside(self):
        self._view[...] = self._content
        self.assert_unchanged()


@dataclass(frozen=True)
class Call:
    """A collective on arrays of shape `(rows, *row)`.

    For a call that divides or joins arrays, that is the shape of one rank's part. With `rows=None`,
    the arrays are 0-dimensional.
    """

    name: str
    rows: int | None = 3
    row: tuple[int, ...] = ()
    dtype: np.dtype = FLOAT32
    op: str = "sum"
    root: int = 0
    uneven: bool = False  # with counts from 0 to `rows`
    layouts: tuple[str, ...] = ("plain",)  # of x; the ranks take them in turn
    outs: tuple[str | None, ...] = (None,)  # the same for out
    seed: int = 0

    def counts(self, size):
        """Entry [i][j] is what rank i has for rank j. All but alltoall use the first row."""
        if not self.uneven:
            return [[self.rows] * size] * size
        drawn = values(self.seed, (size, size), UINT32)
        return (drawn // 4 % (self.rows + 1) * (drawn % 4 > 0)).tolist()  # a quarter are empty

    def input(self, rank, counts):
        match self.name:
            case "allgather" | "gather":
                rows = counts[0][rank]
            case "scatter" | "reduce_scatter":
                rows = sum(counts[0])
            case "alltoall":
                rows = sum(counts[rank])
            case _:
                rows = self.rows
        shape = () if rows is None else (rows, *self.row)
        return values(self.seed * (len(counts) + 1) + rank + 1, shape, self.dtype, self.op)

    def result(self, rank, inputs, counts):
        def part(array, counts):
            return array[sum(counts[:rank]) : sum(counts[: rank + 1])]

        match self.name:
            case "reduce" | "gather" if rank != self.root:
                return None
            case "allreduce" | "reduce":
                return reduced(inputs, self.op)
            case "exscan" if rank == 0:
                return np.full_like(inputs[0], identity(self.op, inputs[0].dtype))
            case "scan" | "exscan":
                return reduced(inputs[: rank + (self.name == "scan")], self.op)
            case "reduce_scatter":
                return reduced([part(array, counts[0]) for array in inputs], self.op)
            case "broadcast":
                return inputs[self.root]
            case "allgather" | "gather":
                return np.concatenate(inputs) if self.uneven else np.stack(inputs)
            case "scatter":
                return part(inputs[self.root], counts[0])
            case "alltoall":
                return np.concatenate([part(*pair) for pair in zip(inputs, counts, strict=True)])

    def make(self, group, x, out=None, counts=None):
        keywords = {} if out is None else {"out": out}
        if self.name in REDUCING:
            keywords["op"] = self.op
        if self.name in ROOTED:
            keywords["root"] = self.root
        if self.uneven and self.name == "alltoall":
            keywords["send_counts"] = counts[group.rank]
            if self.seed % 2:
                keywords["recv_counts"] = [sent[group.rank] for sent in counts]
        elif self.uneven:
            keywords["counts"] = counts[0]
        if self.name == "exscan":
            return group.scan(x, exclusive=True, **keywords)
        if self.name == "scatter" and group.rank != self.root:
            x = None
        return getattr(group, self.name)(x, **keywords)

    def check(self, group):
        rank, counts = group.rank, self.counts(group.size)
        inputs = [self.input(peer, counts) for peer in range(group.size)]
        expected = self.result(rank, inputs, counts)
        x = Placed(inputs[rank], self.layouts[rank % len(self.layouts)])
        layout = self.outs[rank % len(self.outs)] or ("plain" if self.name == "scatter" else None)
        out = None
        if layout and expected is not None and self.name != "broadcast":
            out = Placed(values(self.seed * (group.size + 1), expected.shape, self.dtype), layout)

        got = self.make(group, x.array, out and out.array, counts)

        target = out or (x if self.name in IN_PLACE and expected is not None else None)
        if expected is None:
            assert got is None, f"{got!r}, not None"
        else:
            assert_same(np.asarray(got), expected)
        if target:
            assert got is target.array, "the call did not return the array that it was given"
            target.assert_unchanged_outside()
        if target is not x:
            x.assert_unchanged()


def variants(names=COLLECTIVES, roots=(0,), **fields) -> Iterator[Call]:
    """Yield these collectives from each root, with and without counts if they take any."""
    for name in names:
        for root in roots if name in ROOTED else (0,):
            for uneven in (False, True) if name in COUNTED and fields.get("rows", 1) else (False,):
                yield Call(name, root=root, uneven=uneven, **fields)


def check_all(group, calls: Iterable[Call]):
    for seed, call in enumerate(calls):
        call = replace(call, seed=seed, root=call.root % group.size)
        try:
            call.check(group)
        except Exception as error:
            error.add_note(f"{call} on {group}")
            raise
    group.barrier()


def groups_of_eight(world):
    """Yield the world of 8, then groups of 5 and 3 and of 6 and 2, in reverse rank order."""
    yield world
    for first in (5, 6):
        with world.split(world.rank < first, key=-world.rank) as group:
            yield group


def check_in_groups_of_eight(world, calls):
    for group in groups_of_eight(world):
        check_all(group, calls)
