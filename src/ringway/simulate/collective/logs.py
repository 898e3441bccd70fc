"""Reading measured times: the output of nccl-tests, and of `ringway bench --json`."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from ringway.files import FileError, read_text
from ringway.plans import Collective
from ringway.simulate.collective.operations import bus_factor, collective_named, name_of, spelled
from ringway.units import MiB

_LIMIT = 64 * MiB
_LONGEST_LINE = 1000

# What a terminal, mpirun, srun or NCCL_DEBUG puts into the output. The last comes even in mid-row.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LABEL = re.compile(r"\[[\d,]+\](?:<std\w+>:)?|^\s*\d+:(?=\s|$)")
_DEBUG = re.compile(
    r"(?:\[[\d :.-]+\] )?[^\s:]+:\d+:\d+ +(?:\[\d+\] +)?(?:\S+ )?NCCL (?:INFO|WARN).*"
)

_NAME = re.compile(r"test starting:\s*(\w+)|\b([a-z_]+_perf(?:_mpi)?)\s+-", re.IGNORECASE)
_RANK = re.compile(
    r"\bRank\s+(\d{1,6})\s.*?\bon\s+(\S+)\s+device\s+\d+\s*(?:\[\S*\])?(.*)", re.IGNORECASE
)
_ROW = re.compile(
    r"(?:^|\s)(?P<size>\d{1,18})\s+\d+\s+(?:u?int\d*|b?float\d*|half|double|char|f(?:p)?8\w*)\b"
    r"(?:\s+(?P<op>[a-z]+)\b)?(?P<rest>.*)",
    re.IGNORECASE,
)
_FIGURES = re.compile(
    r"\s+(?:(?P<root>-?\d{1,6})\s+)?(?P<time>\d{1,12}(?:\.\d*)?(?:e\+?\d\d?)?)"
    r"\s+(?P<algbw>\d+\.\d\d+)\s+(?P<busbw>\d+\.\d\d+)(?!\S)",
    re.IGNORECASE,
)
_ANY_FIGURE = re.compile(r"\d[.,]\d")

# By whether a row has an operator and a root.
_BY_COLUMNS = {
    (True, False): (Collective.ALLREDUCE, Collective.REDUCE_SCATTER),
    (True, True): (Collective.REDUCE,),
    (False, False): (Collective.ALLGATHER, Collective.ALLTOALL),
    (False, True): (Collective.BROADCAST, Collective.GATHER, Collective.SCATTER),
}


@dataclass(frozen=True)
class Log:
    operation: str
    ranks: int | None  # None where the log does not say
    hosts: int | None
    gpu: str | None  # the model
    engine: bool  # whether it is from `ringway bench`
    seconds: dict[int, float]  # by ascending size: out of place, and the median of repeats


@dataclass
class _Run:
    name: str | None = None
    ranks: int | None = None
    hosts: set[str] = field(default_factory=set)
    gpu: str | None = None
    times: list[tuple[int, float]] = field(default_factory=list)
    columns: tuple[bool, bool] = (False, False)
    bandwidths: tuple[float, float] = (0.0, 0.0)  # the highest algbw, and its busbw

    def operations(self) -> list[str]:
        """What it may be of. Old logs do not say, but their columns tell some apart."""
        if self.name:
            return [self.name]
        possible = _BY_COLUMNS[self.columns]
        algbw, busbw = self.bandwidths
        if self.ranks and algbw >= 1:
            errors = {each: abs(bus_factor(each, self.ranks) - busbw / algbw) for each in possible}
            possible = tuple(each for each in possible if errors[each] < 0.03) or possible
        return [name_of(each) for each in possible]


def read_log(
    path: str | os.PathLike[str], operation: str | None = None, ranks: int | None = None
) -> Log:
    """The runs in a file. `operation` and `ranks` choose among several. Raises ValueError."""
    wanted = name_of(collective_named(operation)) if operation else None
    text = read_text(path, _LIMIT)
    engine = text.lstrip().startswith("{")
    runs = _bench_runs(text, path) if engine else list(_nccl_runs(text, path))
    if not runs:
        raise FileError(path, "it has no times of nccl-tests or of `ringway bench --json`")

    found = list(dict.fromkeys(name for run in runs for name in run.operations()))
    found = [name for name in found if all(name in run.operations() for run in runs)] or found
    if wanted is None and len(found) > 1:
        raise FileError(path, f"name the operation to compare: {' or '.join(found)}")
    wanted = wanted or found[0]
    if wanted not in found:
        raise FileError(path, f"it has no run of {wanted}, only of {' or '.join(found)}")
    runs = [run for run in runs if wanted in run.operations()]
    if len(runs) > 1 and any(run.name for run in runs):
        runs = [run for run in runs if run.name]

    counts = " and ".join(map(str, sorted({run.ranks for run in runs if run.ranks})))
    runs = [run for run in runs if ranks is None or run.ranks in (None, ranks)]
    if not runs:
        raise FileError(path, f"it has no run on {ranks} ranks, only on {counts}")
    told = {(run.ranks, len(run.hosts)): run for run in runs if run.ranks}
    if len({count for count, _ in told}) > 1:
        raise FileError(path, f"it has runs on {counts} ranks; say which number to compare")
    if len(told) > 1:
        raise FileError(path, "its runs are on different numbers of hosts; give each its own file")

    repeats = defaultdict(list)
    for run in runs:
        for size, seconds in run.times:
            repeats[size].append(seconds)
    seconds_by_size = {size: statistics.median(repeats[size]) for size in sorted(repeats)}
    about = next(iter(told.values()), runs[0])
    hosts = len(about.hosts) or None
    return Log(wanted, about.ranks or ranks, hosts, about.gpu, engine, seconds_by_size)


def _nccl_runs(text: str, path: str | os.PathLike[str]) -> Iterator[_Run]:
    run = _Run()
    for number, line in _lines(text):
        if row := _ROW.search(line):
            if not line.lstrip().startswith("#"):
                _add_row(run, row, path, number)
            continue
        name, rank = _NAME.search(line), _RANK.search(line)
        if run.times and (name or rank or "nthread" in line.lower()):
            yield run
            run = _Run()
        if name:
            run.name = spelled(name[1] or name[2])
        elif rank:
            run.ranks = max(run.ranks or 0, int(rank[1]) + 1)
            run.hosts.add(rank[2])
            run.gpu = rank[3].strip() or None
    if run.times:
        yield run


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, with the rows that a debug message has cut in two joined again."""
    start = ""
    for number, raw in enumerate(text.split("\n"), 1):
        line = _LABEL.sub(" ", _COLOUR.sub("", raw[:_LONGEST_LINE]))
        if "NCCL" in line and (debug := _DEBUG.search(line)):
            start += line[: debug.start()]
            continue
        if start.strip() and (_ROW.search(line) or line.lstrip().startswith("#")):
            yield number - 1, start
            start = ""
        yield number, f"{start} {line}"
        start = ""


def _add_row(run: _Run, row: re.Match[str], path: str | os.PathLike[str], number: int) -> None:
    figures = _FIGURES.match(row["rest"])
    if figures is None:
        if not _ANY_FIGURE.search(row["rest"]):
            return  # the run was stopped before it had timed this size
        raise FileError(path, "this row lacks its time, algbw and busbw, such as 12.34", number)
    size, seconds = int(row["size"]), float(figures["time"]) * 1e-6
    algbw = float(figures["algbw"])
    if size == 0:
        return
    if seconds == 0 or abs(size / seconds / 1e9 - algbw) > 0.02 + 0.1 * algbw:
        cause = f"{size} bytes in {figures['time']} us do not make this row's {algbw} GB/s"
        raise FileError(path, cause, number)
    run.times.append((size, seconds))
    run.columns = (row["op"] or "none").lower() != "none", int(figures["root"] or -1) >= 0
    run.bandwidths = max(run.bandwidths, (algbw, float(figures["busbw"])))


class _Timing(msgspec.Struct):
    operation: str
    bytes: Annotated[int, msgspec.Meta(ge=0)]
    seconds: Annotated[float, msgspec.Meta(ge=1e-12, le=1e12)]


class _Bench(msgspec.Struct):
    ranks: Annotated[int, msgspec.Meta(ge=1)]
    results: list[_Timing]


def _bench_runs(text: str, path: str | os.PathLike[str]) -> list[_Run]:
    try:
        bench = msgspec.json.decode(text, type=_Bench)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FileError(path, f"this is not what `ringway bench --json` prints: {error}") from None
    runs: dict[str, _Run] = {}
    for timing in bench.results:
        name = spelled(timing.operation)
        run = runs.setdefault(name, _Run(name, bench.ranks, {"localhost"}))
        run.times.append((timing.bytes, timing.seconds))
    return list(runs.values())
