"""Checks integers, ranks and tags for the calls that are written in Python."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

ANY = -1
MAX_TAG = 2**31 - 1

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
