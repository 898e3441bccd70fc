"""Checks the arguments that are not buffers: ranks, tags and counts."""

import math
import operator
from collections.abc import Iterable, Mapping, Set
from itertools import accumulate
from typing import Any, SupportsIndex

from ringway.comm.arrays import Array

ANY = -1
MAX_TAG = 2**31 - 1
MAX_ROWS = 2**48  # the size of the address space

Counts = Iterable[SupportsIndex]


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def rank(value: Any, name: str, size: int) -> int:
    number = integer(value, name)
    if not 0 <= number < size:
        raise ValueError(f"{name}={number} is not a rank of this group, which has 0 to {size - 1}")
    return number


def tag(value: Any) -> int:
    number = integer(value, "tag")
    if not 0 <= number <= MAX_TAG:
        raise ValueError(f"tag={number} is not between 0 and {MAX_TAG}")
    return number


def counts(values: Counts, name: str, size: int) -> list[int]:
    if isinstance(values, Mapping | Set):
        raise TypeError(f"{name} must be a sequence in rank order, not a {type(values).__name__}")
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be integers, one per rank, not {values!r}") from None
    if len(numbers) != size:
        raise ValueError(f"{name} has {len(numbers)} entries, but the group has {size} ranks")
    if min(numbers) < 0:
        raise ValueError(f"{name} has the negative entry {min(numbers)}")
    if sum(numbers) > MAX_ROWS:
        raise ValueError(f"{name} adds up to {sum(numbers)}, more rows than any array can hold")
    return numbers


def rows(array: Array, name: str) -> int:
    if array.ndim == 0:
        raise ValueError(f"{name} is 0-dimensional, and this call works along its axis 0")
    return len(array)


def division(x: Array, values: Counts | None, name: str, size: int) -> list[int]:
    """Return how many rows of `x` go to each rank: the checked `values`, or equal parts."""
    length = rows(x, "x")
    if values is None:
        if length % size:
            raise ValueError(
                f"axis 0 of x has length {length}, which does not divide among {size} ranks; "
                f"pass {name}"
            )
        return [length // size] * size
    numbers = counts(values, name, size)
    if sum(numbers) != length:
        raise ValueError(f"{name} adds up to {sum(numbers)}, but axis 0 of x has length {length}")
    return numbers


def bounds(numbers: list[int], x: Array, scale: int) -> list[int]:
    """Return the offset of each rank's rows, and then of their end, in the engine's elements."""
    row = math.prod(x.shape[1:]) * scale
    return [start * row for start in accumulate(numbers, initial=0)]
