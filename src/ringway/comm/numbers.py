"""Reduces scalars by the rules of Python's numbers.

Ranks need not pass the same type: `sum([])` is an int where the others have floats. So every scalar
is sent as a record that holds its kind and its value, and native/kernels/exact.hpp combines those
records.
"""

import math
import struct
import sys
from typing import Any

import numpy as np

from ringway.comm import dtypes
from ringway.comm.arrays import Array

_RECORD = struct.Struct("16sBB?13x")  # the value, its kind, its type, and whether it overflowed
_PARTS = struct.Struct("dd")
_NONE, _INTEGER, _REAL, _COMPLEX = range(4)
_BITS = 128

# The result keeps a type that all ranks gave, if that is bool or one of NumPy's.
_ANY_TYPE, _BOOL, _FIRST_NUMPY_TYPE = range(3)
_ARITHMETIC = ("sum", "mean", "prod")


def op_code(op: str, x: Any) -> int:
    """The engine's number for `op`. Raises TypeError if `x` has no such operation."""
    dtype = dtype_of(x)
    # The mean of integers is a float, as `/` gives.
    return dtypes.op_code(op, np.dtype(float) if op == "mean" and dtype.kind in "biu" else dtype)


def encode(x: Any) -> Array:
    """Return the record of `x`, in memory that the engine can reduce in place."""
    if isinstance(x, np.generic):
        x, given_type = x.item(), _FIRST_NUMPY_TYPE + dtypes.element_of(x.dtype).code
    else:
        given_type = _BOOL if isinstance(x, bool) else _ANY_TYPE
    if isinstance(x, int):
        fits = -(1 << _BITS - 1) <= x < 1 << _BITS - 1
        value = (x if fits else 0).to_bytes(_BITS // 8, sys.byteorder, signed=True)
        record = _RECORD.pack(value, _INTEGER, given_type, not fits)
    else:
        kind = _COMPLEX if isinstance(x, complex) else _REAL
        record = _RECORD.pack(_PARTS.pack(x.real, x.imag), kind, given_type, False)
    return np.frombuffer(bytearray(record), np.uint8)


def decode(record: Array, op: str, x: Any) -> Any:
    """Return the result of a reduction to which this rank passed `x`.

    Raises:
        OverflowError: An integer has become too large for the record.
    """
    data, kind, common_type, overflowed = _RECORD.unpack(record.data)
    if kind == _NONE:
        return _identity(op, x)
    if kind == _INTEGER:
        value: Any = int.from_bytes(data, sys.byteorder, signed=True)
        if op == "mean":  # The engine only copies a single number.
            value = float(value)
    else:
        real, imag = _PARTS.unpack(data)
        value = complex(real, imag) if kind == _COMPLEX else real
    if common_type >= _FIRST_NUMPY_TYPE:
        dtype = dtypes.dtype_of(common_type - _FIRST_NUMPY_TYPE)
        if _keeps_type(dtype, op):
            return _as_numpy(value, dtype)
    if overflowed:
        raise OverflowError(
            f'op="{op}" met an integer of more than {_BITS} bits; use floats, or combine the list '
            "from allgather_object"
        )
    return bool(value) if common_type == _BOOL and op not in _ARITHMETIC else value


def store(value: Any, out: Array) -> None:
    """Write a result to the 0-dimensional `out`, or raise if that would change its value."""
    loses_part = np.iscomplexobj(value) and out.dtype.kind != "c"
    if loses_part or (out.dtype.kind in "biu" and np.array(value, out.dtype) != value):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the result {value!r}")
    out[()] = value


def dtype_of(x: Any) -> np.dtype[Any]:
    """The dtype that the scalar `x` would have as an array."""
    if isinstance(x, np.generic):
        return x.dtype
    return np.dtype(next(kind for kind in (bool, int, float, complex) if isinstance(x, kind)))


def _keeps_type(dtype: np.dtype[Any], op: str) -> bool:
    """Whether the result has the operands' type. A sum of bools is an int, and a mean a float."""
    return op not in _ARITHMETIC if dtype.kind == "b" else op != "mean" or dtype.kind not in "iu"


def _as_numpy(value: Any, dtype: np.dtype[Any]) -> Any:
    """The value as an array of that dtype would hold it: integers wrap, and floats round."""
    if dtype.kind in "iu":
        return np.uint64(value % 2**64).astype(dtype)
    with np.errstate(over="ignore"):
        return dtype.type(value)


def _identity(op: str, x: Any) -> Any:
    """What an exclusive scan gives to rank 0, in the type of its `x`."""
    dtype = dtype_of(x)
    low: Any
    high: Any
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        low, high = False, True
    else:
        high = complex(math.inf, math.inf) if dtype.kind == "c" else math.inf
        low = -high
    value = _as_numpy({"prod": 1, "min": high, "max": low, "and": -1}.get(op, 0), dtype)
    if not _keeps_type(dtype, op):
        return float(value) if op == "mean" else int(value)
    return value if isinstance(x, np.generic) else value.item()
