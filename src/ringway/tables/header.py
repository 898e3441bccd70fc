"""Finds a table's header, the columns that it names, and their units."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ringway.files import FileError

_DELIMITERS = ",;\t|"
_UNIT = re.compile(r"(.*?)[(\[]\s*(?:in )?([^()\[\]]*?)\s*[)\]]\s*", re.DOTALL)
_UNIT_NAME = (
    r"(?:[mun\N{MICRO SIGN}]|milli|micro|nano)?s(?:ec(?:ond)?s?)?|millis|min|[kmgt]i?b|bytes"
)
_SUFFIX = re.compile(rf"(.+?)[ _/-]*(?:in[ _])?({_UNIT_NAME})", re.IGNORECASE)

Columns = Mapping[str, Sequence[str]]  # each column's name, with its aliases


class Header(NamedTuple):
    """A table's header row."""

    line: int
    delimiter: str
    cells: list[str]
    positions: list[tuple[str, int]]  # the name and index of each requested column
    units: dict[str, str]  # by column name, the unit in its title, or ""


def find_header(lines: list[str], path: str, columns: Columns, optional: Collection[str]) -> Header:
    """Return the first line that names the most columns, trying each delimiter."""
    required = [name for name in columns if name not in optional]
    best = Header(0, ",", [], [], {})
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        row = csv.reader(
            [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
        )
        header = match_columns(number, delimiter, [cell.strip() for cell in next(row, [])], columns)
        if len(header.positions) > len(best.positions):
            best = header
    if not any(line.strip() for line in lines):
        raise FileError(path, "the file is empty")
    if not best.positions:
        first = next(number for number, line in enumerate(lines, 1) if line.strip())
        raise FileError(path, f"there is no header that names {', '.join(required)}", first)
    check_header(best, path, required)
    return best


def match_columns(line: int, delimiter: str, cells: list[str], columns: Columns) -> Header:
    """Match a row of titles to the requested columns."""
    names = {_key(other): name for name, others in columns.items() for other in (name, *others)}
    plain = {names.get(_key(cell)) for cell in cells}
    positions, units = [], {}
    for position, cell in enumerate(cells):
        for title, unit in _interpretations(cell):
            name = names.get(_key(title))
            # If there is a column "timestamp", then "time_ms" is a different column.
            if name and (title == cell or name not in plain):
                positions.append((name, position))
                units[name] = unit
                break
    return Header(line, delimiter, cells, positions, units)


def check_header(header: Header, path: str, required: Iterable[str]) -> None:
    """Raise FileError if a column appears twice, or a required one is missing."""
    found = dict(header.positions)
    for name, position in header.positions:
        if found[name] != position:
            both = f"{header.cells[position]!r} and {header.cells[found[name]]!r}"
            raise FileError(path, f"the columns {both} both mean {name}", header.line)
    if missing := [name for name in required if name not in found]:
        has = ", ".join(filter(None, header.cells))[:200]
        raise FileError(path, f"there is no column {missing[0]}; the header has {has}", header.line)


def _interpretations(title: str) -> Iterator[tuple[str, str]]:
    """Yield the ways to split a title into name and unit: "Size (MB)", "start_ms"."""
    if len(title) >= 100:
        return
    if match := _UNIT.fullmatch(title):
        yield match[1], match[2]
    if match := _SUFFIX.fullmatch(title):
        # A plural, such as "times" or "sizes", does not name seconds.
        yield match[1], "" if match[1] + "s" == title else match[2]
    yield title, ""


def _key(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))


def units_in(row: Mapping[str, str]) -> dict[str, str] | None:
    """Return the units by column if the row holds only units, dashes and empty cells."""
    units = {name: unit for name, cell in row.items() if (unit := cell.strip("()[]- "))}
    only = all(
        re.fullmatch(f"{_UNIT_NAME}|tokens?", unit, re.IGNORECASE) for unit in units.values()
    )
    return units if only and any(row.values()) else None
