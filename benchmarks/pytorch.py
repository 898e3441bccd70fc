"""Compares ringway's backend of torch.distributed with others, in calls and in whole steps."""

import os
import re
import sysconfig
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import jobs, libraries, rounds
from benchmarks.install import environment
from benchmarks.libraries import Library
from benchmarks.results import Result, Target, Verdict, at_least
from benchmarks.worker.protocol import Turn
from benchmarks.worker.torch_calls import NBYTES, TORCH_CALLS
from ringway.units import MiB, format_size

BACKEND = "backend"
EXAMPLES = {"ddp_transformer": 1, "tensor_parallel": 1.5}  # with the least ratio wanted
DEEPSPEED = "deepspeed==0.20.4"
MOST_ADDED = 3  # microseconds that a call may cost above one on a backend that does nothing


def deepspeed() -> Library:
    """Return DeepSpeed's shared-memory allreduce, which is compiled at its first use."""
    gloo = libraries.gloo()
    prefix = environment("deepspeed", [DEEPSPEED], extends_ours=True)
    env = gloo.env | {
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(prefix / "extensions"),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),  # for ninja
    }
    library = Library("DeepSpeed", "deepspeed", [], str(prefix / "bin/python"), env)
    build = "from deepspeed.ops.op_builder import ShareMemCommBuilder as B; B().load()"
    with tempfile.NamedTemporaryFile() as log:
        processes = jobs.Processes(library, 1, ["-c", build], Path(log.name))
        if not processes.finish(10 * jobs.TIMEOUT):
            raise processes.failure("could not be compiled")
    return library


def all_reduce(own: Library, sizes: list[int], count: int) -> Result:
    """Time `all_reduce`. `own` is ringway without PyTorch, which shows what the backend adds."""
    gloo, rival = libraries.gloo(), deepspeed()
    with ExitStack() as stack:
        entrants = [
            stack.enter_context(jobs.running(library, 2))
            for library in (replace(own, name=BACKEND, adapter="torch"), gloo, rival, own)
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
    for verdict in Target(mean=2, minimum=1).judge(list(rows.values()), [BACKEND], [rival.name]):
        verdicts.append(replace(verdict, figure=f"against {rival.name}, {verdict.figure}"))
    if 8 in rows:
        added = 1e6 * (rows[8].median(BACKEND) - rows[8].median(own.name))
        verdicts.append(Verdict(BACKEND, "µs added at 8 B", added, "at most 5", added <= 5))
    title = "torch.distributed.all_reduce, 2 ranks"
    return Result(title, "µs", list(rows.values()), [BACKEND], [gloo.name], verdicts)


def calls(own: Library, count: int) -> Result:
    """Time every kind of call, beside a backend that does nothing and so shows PyTorch's share."""
    gloo = libraries.gloo()
    null = replace(gloo, name="null backend", adapter="null")
    with ExitStack() as stack:
        entrants = [
            stack.enter_context(jobs.running(library, 2))
            for library in (replace(own, name=BACKEND, adapter="torch"), null, gloo)
        ]
        rows = [
            rounds.measure(call, Turn(call, NBYTES), entrants, count, 0.003) for call in TORCH_CALLS
        ]
    verdicts = []
    for row in rows:
        pairs = zip(row.values[BACKEND], row.values[null.name], strict=True)
        added = 1e6 * median(ours - nothing for ours, nothing in pairs)
        figure, target = f"µs added to {row.label}", f"at most {MOST_ADDED}"
        verdicts.append(Verdict(BACKEND, figure, added, target, added <= MOST_ADDED))
    title = f"Calls of torch.distributed on {NBYTES} bytes, 2 ranks"
    rows = [replace(row, nbytes=0) for row in rows]  # The rows do not go by size.
    return Result(title, "µs", rows, [BACKEND], [gloo.name], verdicts)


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
