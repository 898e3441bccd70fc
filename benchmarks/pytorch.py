"""Compares ringway's backend of torch.distributed with Gloo, in single calls and whole steps."""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import jobs, libraries, rounds
from benchmarks.libraries import Library
from benchmarks.results import Result, Verdict, at_least
from benchmarks.worker.protocol import Turn
from ringway.units import MiB, format_size

BACKEND = "backend"
EXAMPLES = {"ddp_transformer": 1, "tensor_parallel": 1.5}  # with the least ratio wanted


def all_reduce(own: Library, sizes: list[int], count: int) -> Result:
    """Time `all_reduce`. `own` is ringway without PyTorch, which shows what the backend adds."""
    gloo = libraries.gloo()
    with ExitStack() as stack:
        entrants = [
            stack.enter_context(jobs.running(library, 2))
            for library in (replace(own, name=BACKEND, adapter="torch"), gloo, own)
        ]
        rows = {
            size: rounds.measure(format_size(size), Turn("allreduce", size), entrants, count, 0.005)
            for size in sizes
        }
    ratios = {size: row.ratio(BACKEND, [gloo.name]) for size, row in rows.items()}
    verdicts = []
    for label, small, target in (("up to 1 MiB", True, 20), ("above 1 MiB", False, 3)):
        if among := [ratio for size, ratio in ratios.items() if (size <= MiB) == small]:
            verdicts.append(at_least(BACKEND, f"minimum {label}", min(among), target))
    if 8 in rows:
        added = 1e6 * (rows[8].median(BACKEND) - rows[8].median(own.name))
        verdicts.append(Verdict(BACKEND, "µs added at 8 B", added, "at most 5", added <= 5))
    title = "torch.distributed.all_reduce, 2 ranks"
    return Result(title, "µs", list(rows.values()), [BACKEND], [gloo.name], verdicts)


def steps(count: int) -> Result:
    gloo = libraries.gloo()
    launcher = replace(libraries.ringway(), env=gloo.env)  # so both are bound to cores alike
    backends = {BACKEND: "ringway", gloo.name: "gloo"}
    rows, verdicts = [], []
    for example, target in EXAMPLES.items():
        step = partial(_step_seconds, launcher, example)
        timers = {name: partial(step, backend) for name, backend in backends.items()}
        row = rounds.in_turns(example, timers, count)
        rows.append(row)
        verdicts.append(at_least(BACKEND, example, row.ratio(BACKEND, [gloo.name]), target))
    title = "A step of the PyTorch examples, 2 ranks"
    return Result(title, "ms", rows, [BACKEND], [gloo.name], verdicts)


def _step_seconds(launcher: Library, example: str, backend: str) -> float:
    with tempfile.NamedTemporaryFile("r") as log:
        arguments = [f"examples/{example}.py", "--backend", backend]
        processes = jobs.Processes(launcher, 2, arguments, Path(log.name))
        finished = processes.finish(jobs.TIMEOUT)
        if not (finished and (found := re.search(r"([\d.]+) ms per step", log.read()))):
            raise processes.failure(f"failed to run {example} with {backend}")
        return float(found[1]) / 1000
