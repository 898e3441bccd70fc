"""Reads a table's rows. Each column is then converted as a whole, for speed."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringway.files import FileError, blaming, read_text
from ringway.tables import dates, numbers, records
from ringway.tables.header import (
    Columns,
    Header,
    check_header,
    find_header,
    match_columns,
    units_in,
)
from ringway.tables.numbers import CellError
from ringway.units import MiB, parse_seconds

LIMIT = 256 * MiB
_HEADER_WITHIN = 50  # lines
_CELL_ERROR = re.compile(r"#(?:[A-Z][A-Z/0]+[!?]|N/[AD]|NV|#+)")
_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum):?", re.IGNORECASE)


class Table:
    """The requested columns of a file. Rows count from 0, and `lines` has each row's line.

    `notes` holds sentences on what was assumed while reading, for the caller to show.
    """

    def __init__(
        self, path: str, header: Header, lines: list[int], cells: dict[str, list[str]]
    ) -> None:
        self.path = path
        self.lines = lines
        taken = {position for _, position in header.positions}
        self.ignored = [c for at, c in enumerate(header.cells) if c and at not in taken]
        self.titles = {name: header.cells[position] for name, position in header.positions}
        self.units = header.units
        self.notes: list[str] = []
        self._delimiter = header.delimiter
        self._cells = cells

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self._cells

    def error(self, row: int, cause: object) -> FileError:
        """Return an error that names the row's line."""
        return FileError(self.path, str(cause), self.lines[row])

    def texts(self, name: str) -> list[str]:
        """Return a column's cells, stripped of spaces. An absent column is all empty."""
        return self._cells[name] if name in self else [""] * len(self)

    def numbers(
        self,
        name: str,
        parse: Callable[[str], float] | None = None,
        *,
        whole: bool = False,
        default: float | None = None,
        least: float = 0.0,
        unit: str = "",
    ) -> NDArray[np.float64]:
        """Return a column as finite numbers.

        Args:
            name: The column.
            parse: Parses a number with a unit, which may also stand in the header: "size (MB)".
            whole: Whether the column counts whole things. Then "4,808" is thousands, and without
                `parse` a fraction is an error.
            default: The value of an empty cell, which otherwise is an error.
            least: The lowest valid value.
            unit: The unit of plain numbers, unless the header has one.
        """
        if default is not None and name not in self:
            return np.full(len(self), default, np.float64)
        unit = self.units[name] or unit if parse else ""
        style = numbers.Style(parse, unit, whole, self._delimiter == ";", default)
        with self._blaming(name):
            return numbers.read(self._cells[name], style, least)

    def moments(
        self, name: str, *, default: float | None = None, unit: str = ""
    ) -> NDArray[np.float64]:
        """Return a column as seconds. Dates count from the earliest; "5ms" stays as it is.

        `unit` is that of plain numbers, unless the header has one. With neither, numbers of the
        size of Unix times are read as such, with a note.
        """
        if dates.are_dates(cells := self.texts(name)):
            with self._blaming(name):
                return dates.read(cells)
        values = None if unit else self.bare_times(name, default=default)
        if values is None:
            return self.numbers(name, parse_seconds, default=default, unit=unit)
        if guess := dates.unix_unit(values):
            scale, earliest = dates.UNITS[guess], float(values.min())
            day = np.datetime64(int(earliest / scale), "s").astype("datetime64[D]")
            self.notes.append(f"Times are taken to be Unix times in {guess}, from {day}.")
            return values if guess == "s" else (values - earliest) / scale
        return values

    def bare_times(self, name: str, *, default: float | None = None) -> NDArray[np.float64] | None:
        """Return a column's plain numbers, or None for dates and for times with a unit."""
        cells = self.texts(name)
        if name not in self or not cells or self.units[name] or dates.are_dates(cells):
            return None
        values = self.numbers(name, parse_seconds, default=default)
        return None if cells[int(values.argmax())][-1:].isalpha() else values

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            raise self.error(error.row, f"{self.titles[name]}: {error.cause}") from None


def read_table(
    path: str | os.PathLike[str], columns: Columns, optional: Collection[str] = ()
) -> Table:
    """Read the `columns` of a file of at most LIMIT bytes. Raises FileError.

    Case, spaces and punctuation in the header do not matter. Lines above it, blank rows, comments
    after # and repeats of the header are skipped. There may be no rows. The file may also hold a
    JSON object for each row.
    """
    text = read_text(path, LIMIT)
    parse = parse_records if records.START.match(text) else parse_table
    return parse(text, os.fspath(path), columns, optional)


def parse_table(text: str, path: str, columns: Columns, optional: Collection[str] = ()) -> Table:
    """Parse delimited text, such as CSV."""
    source = io.StringIO(text if text.endswith("\n") else text + "\n")
    header = find_header(list(itertools.islice(source, _HEADER_WITHIN)), path, columns, optional)
    source.seek(0)
    lines: list[int] = []
    cells: dict[str, list[str]] = {name: [] for name, _ in header.positions}
    appenders = [(cells[name].append, position) for name, position in header.positions]
    width = len(header.cells)
    commented: list[tuple[int, list[str]]] = []
    for line, row in _rows(itertools.islice(source, header.line, None), header, path, commented):
        if len(row) != width:
            if any(map(str.strip, row[width:])):
                cause = f"the row has {len(row)} cells and the header {width}"
                hint = f"put quotes around a cell that holds {header.delimiter!r}"
                raise FileError(path, f"{cause}; {hint}", line)
            row += [""] * (width - len(row))
        lines.append(line)
        for append, position in appenders:
            append(row[position].strip())
    everything: list[list[Any]] = [lines, *cells.values()]
    if len(lines) > 1 and _is_total(row, [cells[name] for name in cells if name not in optional]):
        for column in everything:
            del column[-1]
    if lines and (units := units_in({name: cells[name][0] for name in cells})) is not None:
        header.units.update(units)
        for column in everything:
            del column[0]
    table = Table(path, header, lines, cells)
    if commented:
        table.notes.append(
            f"Full rows that start with # are taken to be comments: {len(commented):,} of them,"
            f" from line {commented[0][0]}. Remove the # if they are data."
        )
    return table


def _is_total(row: list[str], required: list[list[str]]) -> bool:
    """Return whether the last row holds totals, and is not just a row named "total"."""
    if not _TOTAL.fullmatch(label := row[0].strip()):
        return False
    return any(
        column[-2][:1].isdigit() if column[-1] == label else not column[-1] for column in required
    )


def parse_records(text: str, path: str, columns: Columns, optional: Collection[str] = ()) -> Table:
    """Parse JSON objects, in sequence or in one array. The first names the columns."""
    with blaming(path):
        objects = records.objects(text)
        line, first = next(objects, (0, None))
        if first is None:
            raise FileError(path, "the file has no records")
        header = match_columns(line, ",", list(first), columns)
        check_header(header, path, (name for name in columns if name not in optional))
        lines = []
        cells: dict[str, list[str]] = {name: [] for name, _ in header.positions}
        appenders = [
            (cells[name].append, header.cells[position]) for name, position in header.positions
        ]
        for number, record in itertools.chain([(line, first)], objects):
            lines.append(number)
            for append, key in appenders:
                append("" if (value := record.get(key)) is None else str(value).strip())
    return Table(path, header, lines, cells)


def _rows(
    source: Iterator[str], header: Header, path: str, commented: list[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each data row with its line.

    Full rows that start with # go to `commented`. If all rows do, the # is part of an id.
    """
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=True)
    line, found = header.line + 1, False
    try:
        for row in reader:
            first = row[0].strip() if row else ""
            if first == header.cells[0] and [c.strip() for c in row] == header.cells:
                pass  # the header repeats where two files were joined
            elif not _is_comment(row) if first.startswith("#") else first or "".join(row).strip():
                if header.line + reader.line_num > line and row[-1].endswith("\n"):
                    raise csv.Error("a quote is never closed")
                found = True
                yield line, row
            elif len(row) >= len(header.cells) and any(cell[:1].isdigit() for cell in row):
                commented.append((line, row))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        hint = "; is a quote never closed?" if "limit" in str(error) else ""
        raise FileError(path, f"{error}{hint}", line) from None
    if not found:
        yield from commented
        commented.clear()


def _is_comment(row: list[str]) -> bool:
    """Return whether a row that starts with # is a comment, and not a cell like #DIV/0!."""
    return not (_CELL_ERROR.fullmatch(row[0].strip()) and "".join(row[1:]).strip())
