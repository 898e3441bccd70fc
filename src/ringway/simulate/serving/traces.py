"""Requests to a language model: when each came, and its tokens in and out."""

import os

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringway.files import FileError
from ringway.simulate import checks
from ringway.tables import Table, read_table
from ringway.tables.dates import is_date
from ringway.units import parse_seconds

_MOST_TOKENS = 10**9
_COLUMNS = {
    "TIMESTAMP": ("time", "arrival", "arrival_time", "arrived_at"),
    "ContextTokens": (
        "prompt_tokens",
        "input_tokens",
        "input_length",
        "request_tokens",
        "num_prefill_tokens",
    ),
    "GeneratedTokens": (
        "output_tokens",
        "completion_tokens",
        "output_length",
        "response_tokens",
        "num_decode_tokens",
    ),
}
_UNITS = ("s", "ms", "us", "ns")
_MOONCAKE = ["timestamp", "inputlength", "outputlength"]
_SURELY_SECONDS = 100  # No trace is over within so many milliseconds.
_UNIX = 1e9  # Unix time in seconds has been above this since 2001.


class Trace:
    """Arrivals are in seconds, in any order. One count of tokens will do for all requests.

    `assumptions` says in sentences what its source left open.
    """

    def __init__(
        self,
        arrivals: ArrayLike,
        prompt_tokens: ArrayLike,
        output_tokens: ArrayLike,
        assumptions: tuple[str, ...] = (),
    ) -> None:
        if np.ndim(arrivals) != 1 or not (count := np.size(arrivals)):
            raise ValueError("arrivals must be a list of one or more times")
        self.arrivals = checks.amounts(arrivals, "arrivals", count).copy()
        self.prompt_tokens = _tokens(prompt_tokens, "prompt_tokens", count)
        self.output_tokens = _tokens(output_tokens, "output_tokens", count)
        self.assumptions = assumptions

    def __len__(self) -> int:
        return len(self.arrivals)

    def __repr__(self) -> str:
        return f"<Trace of {len(self)} requests in {np.ptp(self.arrivals):g} s>"


def read_trace(path: str | os.PathLike[str], *, time_unit: str | None = None) -> Trace:
    """A table or JSON Lines, with the columns of Azure's traces or of Mooncake's.

    `time_unit` is that of times for which the file names none: "s", "ms", "us" or "ns".
    """
    if time_unit not in (None, *_UNITS):
        raise ValueError(f"the time unit must be one of {', '.join(_UNITS)}, not {time_unit!r}")
    table = read_table(path, _COLUMNS)
    if not len(table):
        raise FileError(path, "there are no requests below the header")
    arrivals, notes = _arrivals(table, time_unit)
    counts = [table.numbers(name, whole=True) for name in ("ContextTokens", "GeneratedTokens")]
    if (excess := np.maximum(*counts) > _MOST_TOKENS).any():
        raise table.error(int(excess.argmax()), f"a request has at most {_MOST_TOKENS:,} tokens")
    return Trace(arrivals, counts[0], counts[1], notes)


def _arrivals(table: Table, unit: str | None) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """In seconds, with a note if nothing but the names of the columns gives their unit."""
    times = table.moments("TIMESTAMP", unit=unit or "")
    if unit or table.units["TIMESTAMP"] or not _are_bare(table, times):
        return times, ()
    if ["".join(filter(str.isalnum, table.titles[name].lower())) for name in _COLUMNS] != _MOONCAKE:
        unclear = bool(times.max() >= _SURELY_SECONDS)
        return times, ("Times are taken to be seconds; --time-unit says otherwise.",) * unclear
    if (fractions := times % 1 > 0).any():
        # Tools that make traces like Mooncake's write fractions of seconds, or of milliseconds.
        cause = "these times could be seconds or milliseconds; give --time-unit s or ms"
        raise table.error(int(fractions.argmax()), cause)
    note = (
        "Times are taken to be milliseconds, as in Mooncake's traces; --time-unit says otherwise."
    )
    return times / 1e3, (note,)


def _are_bare(table: Table, times: NDArray[np.float64]) -> bool:
    """Whether the times are numbers that tell no unit, as dates and Unix times do."""
    cells = table.texts("TIMESTAMP")
    latest = cells[int(times.argmax())]
    if not times.any() or is_date(cells[0]) or latest[-1].isalpha():
        return False
    return bool(table.numbers("TIMESTAMP", parse_seconds).min() < _UNIX)


def _tokens(values: ArrayLike, name: str, count: int) -> NDArray[np.int64]:
    if np.shape(values) not in ((), (count,)):
        raise ValueError(f"{name} must be one number, or one for each of the {count} arrivals")
    column = checks.amounts(values, name, count)
    if (column % 1).any() or column.max() > _MOST_TOKENS:
        raise ValueError(f"{name} must be whole numbers of at most {_MOST_TOKENS:,}")
    return column.astype(np.int64)
