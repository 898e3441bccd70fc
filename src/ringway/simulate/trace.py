"""Writes timelines for ui.perfetto.dev, in Chrome's Trace Event Format."""

import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec


class Span(NamedTuple):
    """An interval on a track."""

    track: str  # spans of one track may overlap
    name: str
    start: float  # seconds
    end: float
    details: Mapping[str, object] | None = None  # shown when it is selected


class Sample(NamedTuple):
    """A point of a curve, which stays at `value` until the next."""

    track: str
    name: str
    time: float
    value: float


def write_trace(
    path: str | os.PathLike[str], spans: Iterable[Span], samples: Iterable[Sample] = ()
) -> None:
    """Write a trace, with tracks in the order of their first appearance. Raises OSError."""
    with Path(path).open("wb") as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": [')
        for number, event in enumerate(_events(spans, samples)):
            file.write((b",\n" if number else b"\n") + msgspec.json.encode(event))
        file.write(b"\n]}\n")


def _events(spans: Iterable[Span], samples: Iterable[Sample]) -> Iterator[dict[str, object]]:
    """Yield the events, with a process for each track.

    Perfetto drops slices that overlap on a thread, so a track has a thread for each lane.
    """
    tracks: dict[str, list[Span]] = {}
    for span in spans:
        tracks.setdefault(span.track, []).append(span)
    samples = list(samples)
    names = dict.fromkeys([*tracks, *(sample.track for sample in samples)])
    pids = {track: pid for pid, track in enumerate(names, 1)}
    tids = itertools.count(len(pids) + 1)  # a thread with a process's number is its main one
    for track, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        yield from _lanes(tracks.get(track, []), pid, tids)
    for track, name, time, value in samples:
        point = {"ph": "C", "name": name, "pid": pids[track], "ts": _nanoseconds(time) / 1000}
        yield point | {"args": {"value": float(value)}}


def _lanes(spans: list[Span], pid: int, tids: Iterator[int]) -> Iterator[dict[str, object]]:
    """Yield a track's spans, each in the first lane that is free."""
    busy: list[tuple[int, int]] = []  # until when, and which lane
    free: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        start, end = _nanoseconds(span.start), _nanoseconds(span.end)
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(next(tids))
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": free[0]} | {
                "args": {"name": "lane"}
            }
        tid = heapq.heappop(free)
        heapq.heappush(busy, (end, tid))
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        yield {"ph": "X", "name": span.name, "pid": pid, "tid": tid, **times} | {
            "args": span.details or {}
        }


def _nanoseconds(seconds: float) -> int:
    """Round to Perfetto's clock, so that slices that touch do not overlap there."""
    return round(float(seconds) * 1e9)
