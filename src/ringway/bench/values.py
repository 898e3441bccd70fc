"""Inputs that differ per element and per rank, and the right answers, worked out by NumPy.

The inputs are chosen so that sums and products are exact in any order.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The values repeat, so that every rank can afford to know all ranks' inputs. The period is a
# prime, so that a misplaced segment does not land on equal values.
PERIOD = 65521

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # late, since it takes longer than all else that a rank imports

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


class Values:
    """The inputs of all ranks, and their reductions, for one dtype and operator."""

    def __init__(self, dtype: str, op: str) -> None:
        self.dtype = _dtype(dtype)
        self._op = op

    def of(self, rank: int, count: int, start: int = 0) -> Array:
        """Return `count` elements of a rank's input, from `start`."""
        return self._repeat(self._pattern(rank, start + count), count, start)

    def reduced(self, ranks: int, count: int, start: int = 0) -> Array:
        """Return `count` elements of the reduction of the first `ranks` inputs, from `start`."""
        patterns: Iterable[Array] = (self._pattern(rank, start + count) for rank in range(ranks))
        total = reduce(UFUNCS[self._op], patterns)
        return self._repeat(total / ranks if self._op == "mean" else total, count, start)

    def count_wrong(self, result: Array, expected: Array) -> int:
        differ = result != expected
        if self._op != "mean":
            return int(np.count_nonzero(differ))
        # Dividing by the rank count and multiplying by its inverse round differently.
        eps = 2.0**-7 if self.dtype.name == "bfloat16" else float(np.finfo(self.dtype).eps)
        tolerance = 2 * eps
        got, wanted = (array[differ].astype(np.complex128) for array in (result, expected))
        return int(np.count_nonzero(~np.isclose(got, wanted, rtol=tolerance, atol=0)))

    def _repeat(self, pattern: Array, count: int, start: int) -> Array:
        with np.errstate(over="ignore"):  # a product over many ranks may not fit float16
            return np.resize(np.roll(pattern, -start).astype(self.dtype), count)

    def _pattern(self, rank: int, needed: int) -> Array:
        """Return up to one period of a rank's values. Floats are not yet cast to the dtype."""
        draws = np.random.default_rng(rank).bit_generator.random_raw(min(needed, PERIOD))
        if self.dtype.kind == "b":
            return np.asarray(draws % 2, np.bool)
        if self.dtype.kind in "iu":
            # Even factors would soon make every product zero.
            return (draws | 1 if self._op == "prod" else draws).astype(self.dtype)
        unit = np.array([1, -1, 1j, -1j] if self.dtype.kind == "c" else [1.0, -1.0] * 2)[draws % 4]
        magnitude = 2.0 ** (draws // 4 % 3 - 1.0) if self._op == "prod" else draws // 4 % 256
        return np.asarray(unit * magnitude)
