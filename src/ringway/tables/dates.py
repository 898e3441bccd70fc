"""Reads a column of dates or times of day, as seconds from the earliest.

Only differences matter, so day and month need to be told apart only where that changes them.
dateutil is slow and drops nanoseconds, so it parses each distinct hour once, and the minutes and
seconds are added afterwards.
"""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from ringway.tables.numbers import CellError

_CLOCK = re.compile(r"(?<![\d:.])(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:.])")
_HOUR_AND_ZONE = re.compile(r"\d\d?:00\s*(?:[ap]\.?m\b\.?)?\s*z?(?:[+-][\d:]+)?")
_ISO = re.compile(r"(?:19|20)\d\d-\d\d-\d\d")
_COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)[T_ -]?([01]\d|2[0-3])([0-5]\d)([0-5]\d)"
    r"(?:(?:[.,]|(?=(?:\d{3})+$))(\d+))?(Z|[+-]\d\d:?\d\d)?"
)
_DAY = 86400
_HOUR = 3600

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}  # how many of each make a second


def are_dates(cells: list[str]) -> bool:
    """Return whether a column holds dates or times of day, and not numbers."""
    first = next(filter(None, cells), "")
    return bool(first) and (":" in first or _parse(first) != (None, None) or _are_compact(cells))


def _are_compact(cells: list[str]) -> bool:
    """Return whether all cells are like 20231116181546, which one number may be by chance."""
    return all(map(_COMPACT.fullmatch, filter(None, cells)))


def unix_unit(values: NDArray[np.float64]) -> str | None:
    """Return the unit in which all values are Unix times after 2001, if there is one."""
    for unit, scale in UNITS.items():
        if values.size and 1e9 * scale <= values.min() <= values.max() < 1e10 * scale:
            return unit
    return None


def read(cells: list[str]) -> NDArray[np.float64]:
    """Return each cell's seconds since the earliest. Raises CellError."""
    if _are_compact(cells):
        cells = [_COMPACT.sub(r"\1-\2-\3 \4:\5:\6.\g<7>0\8", cell) for cell in cells]
    if all(map(_ISO.match, cells)):
        # NumPy is the fastest, but only warns about a time zone.
        with suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
            stamps = np.array(cells, "datetime64[ns]").astype(np.int64)
            return (stamps - stamps.min()) / 1e9  # type: ignore[no-any-return]
    hours, within_hour = zip(*map(_split, cells), strict=True)
    first_rows: dict[str, int] = {}
    rows = [first_rows.setdefault(hour, row) for row, hour in enumerate(hours)]
    # No zone means UTC anyway, and dateutil would give "GMT+1" the opposite sign, as POSIX does.
    texts = {row: re.sub("utc|gmt", "", hour.lower()) for hour, row in first_rows.items()}
    undated = all(map(_HOUR_AND_ZONE.fullmatch, texts.values()))
    if undated:
        texts = {row: f"2000-01-01 {text}" for row, text in texts.items()}
    starts = np.zeros(len(cells))
    starts[list(texts)] = _parse_in_one_order(texts, cells)
    seconds = starts[rows] + within_hour
    if undated:
        seconds = _across_midnight(seconds, cells)
    return np.round(seconds - seconds.min(), 9)  # type: ignore[no-any-return]


def _across_midnight(clocks: NDArray[np.float64], cells: list[str]) -> NDArray[np.float64]:
    """Let times with no date pass midnight where that puts neighbouring rows within an hour."""
    steps = np.diff(clocks, prepend=clocks[0])
    jumps = abs(steps) > _DAY / 2
    seconds: NDArray[np.float64] = clocks - _DAY * np.cumsum(np.sign(steps) * jumps)
    doubtful = jumps & ((abs(steps) < _DAY - _HOUR) | (np.ptp(seconds) >= _DAY))
    if doubtful.any():
        row = int(doubtful.argmax())
        cause = f"{cells[row]!r} could be on the day of the row above, or across midnight"
        raise CellError(row, f"{cause}; write the dates too, like 2024-02-01 18:17:03.98")
    return seconds


def _split(cell: str) -> tuple[str, float]:
    """Return the cell rounded down to its hour, and the seconds since that hour."""
    if (clock := _CLOCK.search(cell)) is None:
        return cell, 0.0
    hour, minute, second = clock.groups("0")
    text = f"{cell[: clock.start()]}{hour}:00{cell[clock.end() :]}"
    return text, 60 * int(minute) + float(second.replace(",", "."))


def _parse_in_one_order(texts: dict[int, str], cells: list[str]) -> NDArray[np.float64]:
    """Return each text's seconds since the first, in the order of day and month that fits all."""
    orders = {0, 1}  # the indices into `_parse`'s result that fit all rows so far
    readings = []
    for row, text in texts.items():
        readings.append(times := _parse(text))
        if times == (None, None):
            cause = f"{cells[row]!r:.60} is not a date; write it like 2024-02-01 18:17:03.98"
            raise CellError(row, cause if cells[row] else "the cell is empty")
        if not (orders := {order for order in orders if times[order] is not None}):
            cause = f"{cells[row]!r} has day and month in another order than rows above"
            raise CellError(row, cause)
    seconds = np.array(readings, np.float64)[:, sorted(orders)]
    seconds -= seconds[0]
    if (differ := seconds[:, 0] != seconds[:, -1]).any():
        row = list(texts)[differ.argmax()]
        cause = f"{cells[row]!r} could have the day or the month first; write dates like 2024-02-01"
        raise CellError(row, cause)
    return seconds[:, 0]


def _parse(text: str) -> tuple[float | None, float | None]:
    """Return the Unix time if the day comes first, and if the month does. None does not fit."""
    from dateutil import parser

    # dateutil fills in missing fields and takes plain numbers for dates, so count the fields first.
    date = _HOUR_AND_ZONE.sub(" ", text).strip(" -[]")
    text = " ".join([date, *_HOUR_AND_ZONE.findall(text)])
    numbers = re.findall(r"\d+", date)
    named = any(map(parser.parserinfo().month, re.findall(r"[a-zA-Z]+", date)))
    widths = set(map(len, numbers))
    if len(text) > 100 or len(numbers) + named != 3 or not widths <= {1, 2, 4}:
        return None, None

    def attempt(*, dayfirst: bool, leading: str | None = None) -> float | None:
        with suppress(ValueError, ArithmeticError):
            moment = parser.parse(text.lower(), default=datetime(1, 1, 1), dayfirst=dayfirst)
            # To dateutil the order is only a preference, so check which field came first.
            if moment.year > 1 and (not leading or getattr(moment, leading) == int(numbers[0])):
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return None

    if named or len(numbers[0]) == 4:
        return (time := attempt(dayfirst=False)), time
    dotted = "." in date  # With dots, the day is always first.
    day_first = attempt(dayfirst=True, leading="day")
    return day_first, None if dotted else attempt(dayfirst=False, leading="month")
