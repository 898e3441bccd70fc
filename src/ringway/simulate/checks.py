"""Checks on the numbers that users give to a simulation."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_PRIORITIES = 2**31


def amount(value: Any, name: str, *, allow_inf: bool = False) -> float:
    """Return a size, time or rate as a float. It must be a real number of 0 or more."""
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (number >= 0 and (allow_inf or number < math.inf)):
        raise ValueError(
            f"{name} must be {'' if allow_inf else 'finite and '}0 or more, not {value}"
        )
    return number


def positive(value: Any, name: str) -> float:
    if (number := amount(value, name)) == 0:
        raise ValueError(f"{name} must be more than 0")
    return number


def amounts(values: ArrayLike, name: str, count: int) -> NDArray[np.float64]:
    """Return `count` finite amounts, given that many or one for all."""
    column = _column(np.asarray(values, np.float64), name, count)
    if (wrong := np.flatnonzero(~((column >= 0) & (column < math.inf)))).size:
        amount(float(column[wrong[0]]), f"{name}[{wrong[0]}]")
    return column


def whole(value: Any, name: str, low: int = -_PRIORITIES, high: int = _PRIORITIES - 1) -> int:
    """Return an integer from `low` to `high`, by default in the range of priorities."""
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def wholes(
    values: ArrayLike, name: str, count: int, low: int = -_PRIORITIES, high: int = _PRIORITIES - 1
) -> NDArray[np.int32]:
    """Return `count` integers in that range, given that many or one for all."""
    column = _column(np.asarray(values), name, count)
    if count:
        whole(column.min().item(), name, low, high)
        whole(column.max().item(), name, low, high)
    return column.astype(np.int32)


def _column(values: NDArray[Any], name: str, count: int) -> NDArray[Any]:
    if values.shape not in ((), (1,), (count,)):
        raise ValueError(f"{name} must be one number or {count}, not of the shape {values.shape}")
    return np.broadcast_to(values, count)
