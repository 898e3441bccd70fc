"""Finds a table's header and rows. Columns are converted whole, which is what makes it fast."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway.files import FileError, read_text
from ringway.tables import dates, numbers
from ringway.tables.numbers import CellError
from ringway.units import MiB, parse_seconds

LIMIT = 256 * MiB
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_UNIT = re.compile(r"(.*?)[(\[]\s*(?:in )?([^()\[\]]*?)\s*[)\]]\s*", re.DOTALL)

Columns = Mapping[str, Sequence[str]]  # each name, with the others that it may have


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    places: list[tuple[str, int]]  # of the columns that are asked for


class Table:
    """The columns that were asked for. Rows count from 0, and `lines` has the line of each."""

    def __init__(
        self, path: str, header: _Header, lines: list[int], cells: dict[str, list[str]]
    ) -> None:
        self.path = path
        self.lines = lines
        taken = {place for _, place in header.places}
        self.ignored = [c for at, c in enumerate(header.cells) if c and at not in taken]
        self._titles = {name: header.cells[place] for name, place in header.places}
        self._delimiter = header.delimiter
        self._cells = cells

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self._cells

    def error(self, row: int, cause: object) -> FileError:
        return FileError(self.path, str(cause), self.lines[row])

    def texts(self, name: str) -> list[str]:
        """Without spaces around them. A column that is absent is all empty."""
        return self._cells[name] if name in self else [""] * len(self)

    def numbers(
        self,
        name: str,
        parse: Callable[[str], float] | None = None,
        *,
        whole: bool = False,
        default: float | None = None,
        least: float = 0.0,
    ) -> NDArray[np.float64]:
        """Finite, and `least` or more. An empty cell is an error unless there is a `default`.

        `parse` reads a number with a unit, which may stand in the header: "size (MB)". In a column
        that counts `whole` things, "4,808" is thousands; without `parse`, a fraction is an error.
        """
        if default is not None and name not in self:
            return np.full(len(self), default, np.float64)
        unit = _split_unit(self._titles[name])[1] if parse else ""
        style = numbers.Style(parse, unit, whole, self._delimiter == ";", default)
        with self._blaming(name):
            return numbers.read(self._cells[name], style, least)

    def moments(self, name: str, *, default: float | None = None) -> NDArray[np.float64]:
        """Seconds: numbers and times such as "5ms" as they are, and dates from the earliest."""
        cells = self.texts(name)
        if dates.is_date(next(filter(None, cells), "")):
            with self._blaming(name):
                return dates.read(cells)
        return dates.from_unix(self.numbers(name, parse_seconds, default=default))

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            raise self.error(error.row, f"{self._titles[name]}: {error.cause}") from None


def read_table(
    path: str | os.PathLike[str], columns: Columns, optional: Collection[str] = ()
) -> Table:
    """The `columns` of a file of at most LIMIT bytes. Raises FileError.

    Case, spaces and punctuation in the header do not matter. Whatever is above it, blank rows,
    comments after # and repeats of the header are skipped. There may be no rows.
    """
    return parse_table(read_text(path, LIMIT), os.fspath(path), columns, optional)


def parse_table(text: str, path: str, columns: Columns, optional: Collection[str] = ()) -> Table:
    source = io.StringIO(text if text.endswith("\n") else text + "\n")
    header = _find_header(list(itertools.islice(source, _HEADER_WITHIN)), path, columns, optional)
    source.seek(0)
    lines: list[int] = []
    cells: dict[str, list[str]] = {name: [] for name, _ in header.places}
    takers = [(cells[name].append, place) for name, place in header.places]
    width = len(header.cells)
    for line, row in _rows(itertools.islice(source, header.line, None), header, path):
        if len(row) != width:
            if any(map(str.strip, row[width:])):
                cause = f"the row has {len(row)} cells and the header {width}"
                hint = f"put quotes around a cell that holds {header.delimiter!r}"
                raise FileError(path, f"{cause}; {hint}", line)
            row += [""] * (width - len(row))
        lines.append(line)
        for take, place in takers:
            take(row[place].strip())
    return Table(path, header, lines, cells)


def _rows(source: Iterator[str], header: _Header, path: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for row in reader:
            first = row[0].strip() if row else ""
            if first == header.cells[0] and [c.strip() for c in row] == header.cells:
                pass  # where two files were joined
            elif not first.startswith("#") and (first or "".join(row).strip()):
                if header.line + reader.line_num > line and row[-1].endswith("\n"):
                    raise csv.Error("a quote is never closed")
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        hint = "; is a quote never closed?" if "limit" in str(error) else ""
        raise FileError(path, f"{error}{hint}", line) from None


def _find_header(
    lines: list[str], path: str, columns: Columns, optional: Collection[str]
) -> _Header:
    """The first line that names the most columns, at whichever delimiter does that."""
    names = {_key(other): name for name, others in columns.items() for other in (name, *others)}
    required = [name for name in columns if name not in optional]
    best = _Header(0, ",", [], [])
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        row = csv.reader(
            [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
        )
        cells = [cell.strip() for cell in next(row, [])]
        keys = [_key(_split_unit(cell)[0]) for cell in cells]
        places = [(names[key], place) for place, key in enumerate(keys) if key in names]
        if len(places) > len(best.places):
            best = _Header(number, delimiter, cells, places)
    if not any(line.strip() for line in lines):
        raise FileError(path, "the file is empty")
    if not best.places:
        first = next(number for number, line in enumerate(lines, 1) if line.strip())
        raise FileError(path, f"there is no header that names {', '.join(required)}", first)
    found = dict(best.places)
    for name, place in best.places:
        if found[name] != place:
            both = f"{best.cells[place]!r} and {best.cells[found[name]]!r}"
            raise FileError(path, f"the columns {both} both mean {name}", best.line)
    if missing := [name for name in required if name not in found]:
        has = ", ".join(filter(None, best.cells))[:200]
        raise FileError(path, f"there is no column {missing[0]}; the header has {has}", best.line)
    return best


def _split_unit(title: str) -> tuple[str, str]:
    match = _UNIT.fullmatch(title) if len(title) < 100 else None
    return (match[1], match[2]) if match else (title, "")


def _key(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))
