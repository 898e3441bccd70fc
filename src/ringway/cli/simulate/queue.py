"""`ringway simulate queue`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import typer

from ringway.cli import options
from ringway.cli.options import optional
from ringway.cli.output import print_json, print_stderr, print_table, printable, refuse
from ringway.cli.progress import progress
from ringway.simulate.queue import Outcome, Workload, read_workload, replay
from ringway.units import format_seconds, parse_seconds

_JOBS = 20  # with at most this many jobs, each gets a row
_WARNINGS = 5
_WAITS = {"mean": "mean", "median": "median", "p95": "95th percentile", "max": "longest"}
_RUNS = ("filling gaps", "without")


def queue(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A case in JSON or an SWF trace, or - for standard input."
        ),
    ],
    case: Annotated[
        str | None, optional("NAME", "The case to take from a file of several.")
    ] = None,
    workers: Annotated[int | None, optional("N", "Run a trace on so many workers.")] = None,
    cpus: Annotated[int | None, optional("N", "The CPUs of each of them.")] = None,
    rate_scale: Annotated[float, optional("X", "Let jobs come X times as fast.")] = 1.0,
    ageing: Annotated[
        str, typer.Option(metavar="TIME", help="The wait that is worth one priority, or 'off'.")
    ] = "1h",
    json: options.JsonOption = False,
) -> None:
    """Replay jobs through the queue's own policy, with and without gap filling.

    A trace runs on one worker with all of its machine's processors, unless options say otherwise.

    \b
    Examples:
      ringway simulate queue case.json --json
      ringway simulate queue trace.swf --workers 4 --cpus 48 --rate-scale 2
    """
    if not 1e-3 <= rate_scale < math.inf:
        refuse(f"--rate-scale must be 0.001 or more, not {rate_scale:g}")
    try:
        ageing_time = None if ageing == "off" else parse_seconds(ageing)
    except ValueError as error:
        refuse(f"--ageing: {error}")
    try:
        workload = read_workload(file, case=case, workers=workers, cpus=cpus)
        jobs = [replace(job, submit=job.submit / rate_scale) for job in workload.jobs]
        workload = replace(workload, jobs=jobs)
        with progress("starts") as report:
            filled = replay(workload, ageing=ageing_time, progress=lambda n, of: report(n, 2 * of))
            strict = replay(
                workload,
                ageing=ageing_time,
                fill_gaps=False,
                progress=lambda n, of: report(of + n, 2 * of),
            )
    except ValueError as error:
        refuse(error)
    if json:
        print_json(_document(workload, filled, strict))
    else:
        _show(workload, filled, strict)
    for index, reason in list(filled.never.items())[:_WARNINGS]:
        print_stderr(
            printable(f"warning: job {workload.jobs[index].name} can never start: {reason}")
        )
    if len(filled.never) > _WARNINGS:
        print_stderr(f"warning: nor can {len(filled.never) - _WARNINGS:,} more; --json lists them")


def _summary(workload: Workload, outcome: Outcome) -> dict[str, Any]:
    each = [
        [start - job.submit for start in starts]
        for job, starts in zip(workload.jobs, outcome.starts, strict=True)
    ]
    waits = [wait for own in each for wait in own]
    figures = [np.mean(waits), *np.percentile(waits, [50, 95, 100])] if waits else []
    return {
        "started": [starts.count(0) for starts in outcome.starts],
        "waits": dict.fromkeys(_WAITS) | dict(zip(_WAITS, map(float, figures), strict=False)),
        "makespan": outcome.makespan,
        "utilisation": outcome.utilisation,
        "jobs": [
            {
                "name": job.name,
                "first_start": min(starts, default=None),
                "last_end": starts[-1] + job.duration if starts else None,
                "mean_wait": sum(own) / len(own) if own else None,
            }
            for job, starts, own in zip(workload.jobs, outcome.starts, each, strict=True)
        ],
    }


def _document(workload: Workload, filled: Outcome, strict: Outcome) -> dict[str, object]:
    return _summary(workload, filled) | {
        "without_gap_filling": _summary(workload, strict),
        "never": [{"job": index, "reason": reason} for index, reason in filled.never.items()],
        "notes": workload.notes,
    }


def _show(workload: Workload, filled: Outcome, strict: Outcome) -> None:
    runs = [_summary(workload, outcome) for outcome in (filled, strict)]
    tasks, workers = sum(map(len, filled.starts)), len(workload.workers)
    print(f"{tasks:,} job{'s' * (tasks != 1)} ran on {workers:,} worker{'s' * (workers != 1)}\n")
    rows: list[Sequence[object]] = [
        *(
            [f"{text} wait", *(_time(r["waits"][key]) for r in runs)]
            for key, text in _WAITS.items()
        ),
        ["all done after", *(_time(run["makespan"]) for run in runs)],
        *(
            [f"{name} in use", *(f"{run['utilisation'][name]:.1%}" for run in runs)]
            for name in filled.utilisation
        ),
    ]
    print_table(["", *_RUNS], rows, right=_RUNS)
    if 0 < len(workload.jobs) <= _JOBS:
        columns = ["count", "priority", "start at 0", "mean wait", "without"]
        each = [
            [job.name, job.count, job.priority, runs[0]["started"][index]]
            + [_time(run["jobs"][index]["mean_wait"]) for run in runs]
            for index, job in enumerate(workload.jobs)
        ]
        print()
        print_table(["job", *columns], each, right=columns)
    if workload.notes:
        print("", *workload.notes, sep="\n")


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else format_seconds(seconds)
