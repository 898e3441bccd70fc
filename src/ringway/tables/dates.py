"""A column of dates and times of day, as seconds from the earliest.

Only differences matter, so day and month need to be told apart only where that changes them.
"""

import datetime
import re
import warnings
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ringway.tables.numbers import CellError

_CLOCK = re.compile(
    r"(?<![\d:.])([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:.])"
    r"\s*(?:([ap])\.?m\b\.?)?\s*(?:z\b|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_ISO = re.compile(r"(?:19|20)\d\d-\d\d-\d\d")
_COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)[T_ -]?([01]\d|2[0-3])([0-5]\d)([0-5]\d)"
    r"(?:(?:[.,]|(?=(?:\d{3})+$))(\d+))?(Z|[+-]\d\d:?\d\d)?"
)
_TOKEN = re.compile(r"(\d+)(?:st|nd|rd|th)?|([^\W\d]+)")
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_MONTH = {m[:n]: at for at, m in enumerate(_MONTHS.split(), 1) for n in (3, 4, None)}
_FILLERS = {day[:n] for day in _WEEKDAYS.split() for n in (3, None)} | {"at", "of", "t"}
_DAY = 86400
_HOUR = 3600

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}  # in a second


def are_dates(cells: list[str]) -> bool:
    first = next(filter(None, cells), "")
    return bool(first) and (":" in first or any(_days(first)) or _are_compact(cells))


def _are_compact(cells: list[str]) -> bool:
    """Whether they are like 20231116181546. A number may be so by chance, so all must be."""
    return all(map(_COMPACT.fullmatch, filter(None, cells)))


def unix_unit(values: NDArray[np.float64]) -> str | None:
    """The unit in which all of them are Unix times after 2001, if there is one."""
    for unit, scale in UNITS.items():
        if values.size and 1e9 * scale <= values.min() <= values.max() < 1e10 * scale:
            return unit
    return None


def read(cells: list[str]) -> NDArray[np.float64]:
    if _are_compact(cells):
        cells = [_COMPACT.sub(r"\1-\2-\3 \4:\5:\6.\g<7>0\8", cell) for cell in cells]
    if all(map(_ISO.match, cells)):
        with suppress(ValueError, Warning), warnings.catch_warnings(action="error"):  # of a zone
            stamps = np.array(cells, "datetime64[ns]").astype(np.int64)
            return (stamps - stamps.min()) / 1e9  # type: ignore[no-any-return]
    first_rows: dict[str, int] = {}  # of each date
    date_rows, clocks = [], []
    for row, cell in enumerate(cells):
        date, clock = _split(cell)
        date_rows.append(first_rows.setdefault(date, row))
        clocks.append(clock)
    days = np.zeros(len(cells))
    days[list(first_rows.values())] = _settle(first_rows, cells)
    seconds = days[date_rows] * _DAY + clocks
    if list(first_rows) == [""]:
        seconds = _across_midnight(seconds, cells)
    return np.round(seconds - seconds.min(), 9)  # type: ignore[no-any-return]


def _across_midnight(clocks: NDArray[np.float64], cells: list[str]) -> NDArray[np.float64]:
    """Times with no date pass midnight where that puts neighbouring rows within an hour."""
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
    """The date's text, and the seconds from its midnight in UTC."""
    match = _CLOCK.search(cell)
    if match is None:
        return cell or "?", 0.0
    hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (half in "pP") if half else int(hour)
    minutes = 60 * hours + int(minute)
    if sign:
        minutes -= int(f"{sign}1") * (60 * int(zone_hours) + int(zone_minutes or 0))
    date = f"{cell[: match.start()]} {cell[match.end() :]}".strip()
    return date, 60 * minutes + float(second.replace(",", ".") or 0)


def _settle(first_rows: dict[str, int], cells: list[str]) -> list[int]:
    """Each date's days from the earliest, by the order of day and month that fits them all."""
    if list(first_rows) == [""]:
        return [0]
    readings: list[list[int] | None] = [[], []]
    for date, row in first_rows.items():
        if not any(days := _days(date)):
            cause = f"{cells[row]!r:.60} is not a date; write it like 2024-02-01 18:17:03.98"
            raise CellError(row, cause if cells[row] else "the cell is empty")
        for order, (reading, day) in enumerate(zip(readings, days, strict=True)):
            if day is None:
                readings[order] = None
            elif reading is not None:
                reading.append(day)
        if not any(readings):
            raise CellError(row, f"{date!r} has day and month in another order than rows above")
    fitting = [np.subtract(reading, reading[0]) for reading in readings if reading]
    for (date, row), one, other in zip(first_rows.items(), fitting[0], fitting[-1], strict=True):
        if one != other:
            cause = f"{date!r} could have the day or the month first; write dates like 2024-02-01"
            raise CellError(row, cause)
    return (fitting[0] - fitting[0].min()).tolist()  # type: ignore[no-any-return]


def _days(date: str) -> tuple[int | None, int | None]:
    """Its number if the day comes first, and if the month does."""
    tokens = _TOKEN.findall(date[:100].lower())
    digits = [number for number, _ in tokens if number]
    words = [word for _, word in tokens if word and word not in _FILLERS]
    if len(words) == 1 and words[0] in _MONTH and len(digits) == 2:
        day, year = reversed(digits) if len(digits[0]) == 4 else digits
        digits = [str(_year(year)), str(_MONTH[words[0]]), day]
    elif words or len(digits) != 3:
        return None, None
    if len(digits[0]) == 4:
        number = _day(*digits)
        return number, number
    first, second, year = digits
    # With dots, the day is always first.
    return _day(year, second, first), None if "." in date else _day(year, first, second)


def _day(year: str, month: str, day: str) -> int | None:
    with suppress(ValueError, OverflowError):
        if len(year) in (2, 4):
            return datetime.date(_year(year), int(month), int(day)).toordinal()
    return None


def _year(digits: str) -> int:
    return int(digits) + 2000 * (len(digits) == 2)
