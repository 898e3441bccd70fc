"""Reads a trace in the Standard Workload Format. Each job becomes a gang of one-CPU ranks."""

import re
from functools import cache

from ringway.files import FileError
from ringway.scheduler.policy import Request
from ringway.simulate.queue.workload import LONGEST, MAX_TASKS, MAX_WORKERS, Job, Workload

_FIELDS = 18
_NAME, _SUBMIT, _RUN_TIME, _ALLOCATED, _REQUESTED, _STATUS = 0, 1, 3, 4, 7, 10
_PARTS = (2, 3, 4)  # the status of a line that repeats a part of another line's job
_SIZE = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*(\d{1,9})(?!\S)", re.IGNORECASE)


def parse_swf(text: str, path: str, workers: int | None, cpus: int | None) -> Workload:
    request = cache(lambda ranks: Request(({"cpus": 1},), ranks))
    header, jobs, unknown, width = {}, [], 0, 0
    for number, line in enumerate(text.split("\n"), 1):
        if size := _SIZE.match(line.strip()):
            header[size[1].lower()] = int(size[2])
        if not (words := line.partition(";")[0].split()):
            continue
        width = width or len(words)
        try:
            fields = _fields(words, width)
        except ValueError as error:
            raise FileError(path, str(error), number) from None
        ranks = int(fields[_ALLOCATED] if fields[_ALLOCATED] > 0 else fields[_REQUESTED])
        if fields[_STATUS] in _PARTS:
            continue
        if ranks <= 0 or min(fields[_SUBMIT], fields[_RUN_TIME]) < 0:
            unknown += 1
        else:
            jobs.append(Job(request(ranks), 1, 0, fields[_SUBMIT], fields[_RUN_TIME], words[_NAME]))
    if not jobs:
        raise FileError(path, "no job has a submit time, a run time and a number of processors")
    notes = [f"Jobs left out, for want of a time or a size: {unknown:,}."] if unknown else []
    total = header.get("maxprocs")
    if cpus is None and not total:
        widest = max(job.request.ranks for job in jobs)
        total = max(widest, header.get("maxnodes", 0))
        source = "the widest job" if total == widest else "MaxNodes"
        notes.append(f"The header has no MaxProcs, so it is taken from {source}: {total:,}.")
    return Workload(
        _workers(total or header.get("maxnodes"), workers, cpus), jobs, notes=tuple(notes)
    )


def _fields(words: list[str], width: int) -> list[float]:
    """Return the standard's fields. A site may add more, as many as in the first line's `width`."""
    # More numbers than the first line has mean that a number was split, or two lines were joined.
    shifted = len(words) > width and words[width].lstrip("-").isdecimal()
    if len(words) < _FIELDS or shifted:
        raise ValueError(
            f"a line of an SWF trace has {_FIELDS} numbers with spaces between them, and this one "
            f"has {len(words)} words; a case is JSON, and begins with {{"
        )
    fields = []
    for index, word in enumerate(words[:_FIELDS]):
        try:
            fields.append(float(word))
        except ValueError:
            raise ValueError(f"field {index + 1} is {word[:40]!r}, which is no number") from None
    for index in (_SUBMIT, _RUN_TIME):
        if not abs(fields[index]) <= LONGEST:
            raise ValueError(f"field {index + 1} must be a time in seconds, not {words[index]}")
    for index in (_ALLOCATED, _REQUESTED):
        if not abs(fields[index]) <= MAX_TASKS or fields[index] % 1:
            raise ValueError(f"field {index + 1} must count processors, not {words[index]}")
    return fields


def _workers(
    total: int | None, workers: int | None, cpus: int | None
) -> list[tuple[dict[str, float], str]]:
    """Return the workers. What is not given is chosen to match the trace's `total` of CPUs."""
    for option, count in (("--workers", workers), ("--cpus", cpus)):
        if count is not None and not 1 <= count <= MAX_TASKS:
            raise ValueError(f"{option} must be from 1 to {MAX_TASKS:,}, not {count}")
    cpus = cpus or -(-(total or 1) // (workers or 1))
    workers = workers or -(-(total or 1) // cpus)
    if workers > MAX_WORKERS:
        raise ValueError(f"{workers:,} workers are more than the limit of {MAX_WORKERS:,}")
    return [({"cpus": cpus}, "")] * workers
