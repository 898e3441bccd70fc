"""Traces of requests to a language model: when each arrived, and its tokens in and out."""

import os
import re

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringway.files import FileError
from ringway.simulate import checks
from ringway.tables import Table, read_table
from ringway.tables.dates import UNITS, unix_unit

_MAX_TOKENS = 10**9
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
_TOKENS = re.compile(r"|tok(en)?s?|count|total|int(eger)?|n|#", re.IGNORECASE)  # as a unit
_MOONCAKE = ["timestamp", "inputlength", "outputlength"]
_SURELY_SECONDS = 100  # No trace is over within so many milliseconds.
_MAX_SECONDS = 1e10  # No clock shows more, not even Unix time.
_DAY = 86400


class Trace:
    """A list of requests.

    Args:
        arrivals: Each request's time in seconds, in any order.
        prompt_tokens: Each request's tokens of input, or one number for all.
        output_tokens: Each request's tokens of output, or one number for all.
        assumptions: Sentences on what the source left open.

    Raises:
        ValueError: There is no request, the lengths differ, or a number is out of range.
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
    """Read a trace with the columns of Azure's traces or of Mooncake's.

    Args:
        path: A table or JSON Lines, or "-" for standard input.
        time_unit: The unit of times for which the file names none: "s", "ms", "us" or "ns".

    Raises:
        ValueError: The file cannot be read, has a bad cell, or leaves the unit of time in doubt.
    """
    if time_unit not in (None, *UNITS):
        raise ValueError(f"the time unit must be one of {', '.join(UNITS)}, not {time_unit!r}")
    table = read_table(path, _COLUMNS)
    if not len(table):
        raise FileError(path, "there are no requests below the header")
    arrivals, notes = _arrivals(table, time_unit)
    counts = [_counts(table, name) for name in ("ContextTokens", "GeneratedTokens")]
    if (excess := np.maximum(*counts) > _MAX_TOKENS).any():
        raise table.error(int(excess.argmax()), f"a request has at most {_MAX_TOKENS:,} tokens")
    return Trace(arrivals, counts[0], counts[1], (*table.notes, *notes))


def _counts(table: Table, name: str) -> NDArray[np.float64]:
    if not _TOKENS.fullmatch(unit := table.units[name]):  # Even "k" may be 1,000 or 1,024.
        cause = f"{table.titles[name]}: the unit {unit!r} is not understood"
        raise FileError(table.path, f"{cause}; count single tokens, and take it out of the header")
    return table.numbers(name, whole=True)


def _arrivals(table: Table, unit: str | None) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Return the arrivals in seconds, with a note if their unit is a guess."""
    bare = None if unit else table.bare_times("TIMESTAMP")
    if bare is None or not bare.any():
        return table.moments("TIMESTAMP", unit=unit or ""), ()
    titles = ["".join(filter(str.isalnum, table.titles[name].lower())) for name in _COLUMNS]
    unix, note = unix_unit(bare), ""
    if titles == _MOONCAKE and unix not in (None, "ms"):
        cause = (
            f"these times could be Unix times in {unix}, or milliseconds as in Mooncake's traces"
        )
        raise table.error(0, f"{cause}; give --time-unit {unix} or ms")
    if unix:
        times = table.moments("TIMESTAMP")
    elif titles != _MOONCAKE:
        times, note = bare, "seconds" if bare.max() >= _SURELY_SECONDS else ""
    elif (fractions := bare % 1 > 0).any():
        # Tools that make traces like Mooncake's write fractions of seconds, or of milliseconds.
        cause = "these times could be seconds or milliseconds; give --time-unit s or ms"
        raise table.error(int(fractions.argmax()), cause)
    else:
        times, note = bare / 1e3, "milliseconds, as in Mooncake's traces"
    _check_plausible(table, times, note or f"Unix times in {unix}")
    return times, (f"Times are taken to be {note}; --time-unit says otherwise.",) * bool(note)


def _check_plausible(table: Table, times: NDArray[np.float64], guess: str) -> None:
    """Refuse a guessed unit that spreads the requests over a year, or under one a day."""
    days = np.ptp(times) / _DAY
    if days > min(len(times), 365):
        fault = f"{len(times):,} requests would take {days:,.0f} days"
    elif times.max() >= _MAX_SECONDS:
        fault = f"{table.texts('TIMESTAMP')[int(times.argmax())]!r:.40} is centuries"
    else:
        return
    remedy = "give --time-unit s, ms, us or ns, or write dates like 2024-02-01 18:17:03.98"
    raise FileError(table.path, f"{table.titles['TIMESTAMP']}: as {guess}, {fault}; {remedy}")


def _tokens(values: ArrayLike, name: str, count: int) -> NDArray[np.int64]:
    if np.shape(values) not in ((), (count,)):
        raise ValueError(f"{name} must be one number, or one for each of the {count} arrivals")
    column = checks.amounts(values, name, count)
    if (column % 1).any() or column.max() > _MAX_TOKENS:
        raise ValueError(f"{name} must be whole numbers of at most {_MAX_TOKENS:,}")
    return column.astype(np.int64)
