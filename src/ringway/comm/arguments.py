"""Checks integers for the calls that are written in Python."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

ANY = -1

Counts = Iterable[SupportsIndex]


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
