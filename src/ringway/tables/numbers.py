"""Reads a column of numbers, with a decimal point or comma, thousands separators, or units."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway.units import LARGEST

_NUMBER = re.compile(r"([+-]?[\d.,]*\d[.,]?)((?:[eE][+-]?\d+)?)\s*(.*)", re.DOTALL)
_SPACED = re.compile(r"(?<=\d)[\s'_\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d{{2,3}})*[{mark}]\d{{3}}") for mark in ".,"
}
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_OTHER = {".": ",", ",": "."}
_WORDS = {"byte": "B", "bytes": "B", "millis": "ms", "minutes": "min", "hours": "h"} | {
    prefix + word: f"{short}s"
    for short, long in (("", ""), ("m", "milli"), ("u", "micro"), ("n", "nano"))
    for prefix in (short, long)
    for word in ("sec", "secs", "second", "seconds")
}


class CellError(ValueError):
    """A cell that cannot be read. `row` counts from 0."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause


class Style(NamedTuple):
    """How the numbers of one column are to be read."""

    parse: Callable[[str], float] | None  # parses a number that has a unit
    unit: str  # the unit of numbers that have none
    whole: bool
    semicolons: bool  # whether ";" separates cells, as is usual with a decimal comma
    default: float | None


def read(cells: list[str], style: Style, least: float) -> NDArray[np.float64]:
    """Return the cells as finite numbers of `least` or more. Raises CellError."""
    values = None
    if not style.unit and not style.semicolons:
        with suppress(ValueError):
            values = np.array(list(map(float, cells)), np.float64)
    if values is None:
        values = _read_formatted(cells, style)
    faults = {
        "is not a finite number": ~np.isfinite(values),
        f"is below {least:g}": values < least,
        "is too large": values > LARGEST,
    }
    if style.whole and style.parse is None:
        faults["is not a whole number"] = values != np.floor(values)
    for fault, rows in faults.items():
        if rows.any():
            raise CellError(row := int(rows.argmax()), f"{cells[row]!r:.40} {fault}")
    return values


def _read_formatted(cells: list[str], style: Style) -> NDArray[np.float64]:
    spellings = dict.fromkeys(cells)
    mark = _decimal_mark(spellings)
    values = {}
    for cell in spellings:
        try:
            values[cell] = _value(cell, mark, style)
        except ValueError as error:
            raise CellError(cells.index(cell), str(error)[:200]) from None
    return np.array([values[cell] for cell in cells], np.float64)


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        match = None if cell.isdecimal() else _NUMBER.match(_SPACED.sub("", _normalized(cell)))
        if match and (marks := [char for char in match[1] if char in _OTHER]):
            if marks.count(marks[-1]) > 1:
                return _OTHER[marks[-1]]
            if not _GROUPED[marks[-1]].fullmatch(match[1]):
                return marks[-1]
    return None


def _value(cell: str, mark: str | None, style: Style) -> float:
    if cell.isdecimal() and not style.unit:
        return float(cell)
    if not cell:
        if style.default is None:
            raise ValueError("the cell is empty")
        return style.default
    match = _NUMBER.fullmatch(_SPACED.sub("", _normalized(cell)))
    if match is None or (match[3] and style.parse is None):
        raise ValueError(f"{cell!r:.40} is not a number")
    digits, exponent, unit = match[1], match[2], match[3] or style.unit
    unit = _WORDS.get(unit.lower(), unit)
    mark = mark or _likely_mark(digits, style.whole and unit in ("", "B"), style.semicolons)
    integer, _, fraction = digits.partition(mark)
    grouped = _OTHER[mark] not in integer or _GROUPED[_OTHER[mark]].fullmatch(integer)
    if not grouped or not (fraction + "0").isdecimal():
        raise ValueError(f"{cell!r:.40} is not a number with {mark!r} as its decimal mark")
    plain = f"{integer.replace(_OTHER[mark], '')}.{fraction}{exponent}"
    if not unit or style.parse is None:
        return float(plain)
    return math.copysign(style.parse(plain.lstrip("+-") + unit), float(plain))


def _normalized(cell: str) -> str:
    """Replace the Unicode minus, and the full-width forms of East Asian keyboards."""
    return cell.replace("\N{MINUS SIGN}", "-").translate(_NARROW)


def _likely_mark(digits: str, counts: bool, semicolons: bool) -> str:
    """Choose the decimal mark for "1,234" or "1.234", where no other cell settles it."""
    if "," not in digits:
        return "," if counts and semicolons else "."
    if not (counts or semicolons):
        either = f"{digits.replace(',', '')} or {digits.replace(',', '.')}"
        raise ValueError(f"{digits!r} could be {either}; write the one that you mean")
    return "." if counts else ","
