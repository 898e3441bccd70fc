"""Times the start of a job under each `--engine`, and as the number of ranks grows."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError, jobs, rounds
from benchmarks.libraries import Library
from benchmarks.options import Options
from benchmarks.results import Result, Row, Verdict

_BARRIER = "import ringway; ringway.init().barrier()"
_COUNTS = (8, 32, 128)
_SLACK = 1.5  # caches and the kernel's scheduler make an oversubscribed start a little slower

# Sockets are counted after traffic between all pairs, and before any rank leaves.
_COUNT_SOCKETS = """\
import numpy, pathlib, ringway
world = ringway.init()
world.alltoall(numpy.zeros((world.size, 1)))
print(sum(one.is_socket() for one in pathlib.Path("/proc/self/fd").iterdir()))
world.barrier()
"""


def engines(options: Options) -> Result:
    own = options.ours[0]
    with ExitStack() as stack:
        entrants = [replace(own, name="local")]
        for name, cluster in _clusters(stack).items():
            launcher = [*cluster.enter, *own.launcher[:-1], f"--engine={name}", "--nodes=2", "--"]
            entrants.append(replace(own, name=name, launcher=launcher, env=own.env | cluster.env))
        timers = {one.name: partial(jobs.time_whole_job, one, 2, _BARRIER) for one in entrants}
        row = rounds.in_turns("2 ranks", timers, options.rounds or 5)
    title = "Start, one barrier and exit, under each engine (Slurm and Ray on two test hosts)"
    return Result(title, "ms", [row], [], [], [])


def _clusters(stack: ExitStack) -> dict[str, Any]:
    try:
        import pytest

        from tests.support import ray_cluster, slurm_cluster
    except ImportError as error:
        raise BenchmarkError(f"the test clusters need {error.name}") from None
    try:
        slurm_cluster.require()
        ray_cluster.require()
    except (pytest.skip.Exception, pytest.fail.Exception) as error:
        raise BenchmarkError(error.msg) from None
    kinds = {"slurm": slurm_cluster.Slurm, "ray": ray_cluster.Ray}
    return {name: stack.enter_context(kind()) for name, kind in kinds.items()}


def many_ranks(options: Options) -> Result:
    """Check that the time and the sockets per rank do not grow with the number of ranks."""
    own = options.ours[0]
    rows = {count: Row(f"{count} ranks", {"whole job": [], "per rank": []}) for count in _COUNTS}
    for _, count in rounds.alternate(list(_COUNTS), options.rounds or 3):
        seconds = jobs.time_whole_job(own, count, _BARRIER)
        rows[count].values["whole job"].append(seconds)
        rows[count].values["per rank"].append(seconds / count)
    sockets = {count: _most_sockets(own, count) for count in _COUNTS}

    few, many = _COUNTS[0], _COUNTS[-1]
    slower = rows[many].median("per rank") / rows[few].median("per rank")
    more = sockets[many] / sockets[few]
    verdicts = [
        Verdict(own.name, f"most sockets of a rank among {n}:", sockets[n]) for n in _COUNTS
    ]
    for figure, growth, most in (("time", slower, _SLACK), ("sockets", more, 1)):
        figure = f"{figure} per rank, {many} ranks against {few}:"
        verdicts.append(Verdict(own.name, figure, growth, f"at most {most:g}", growth <= most))
    title = "Start, one barrier and exit on one host, by the number of ranks"
    return Result(title, "ms", list(rows.values()), [], [], verdicts)


def _most_sockets(library: Library, ranks: int) -> int:
    with tempfile.NamedTemporaryFile("r") as log:
        processes = jobs.Processes(library, ranks, ["-c", _COUNT_SOCKETS], Path(log.name))
        if not processes.finish(jobs.TIMEOUT):
            raise processes.failure("failed to count its sockets")
        return max(int(line.split()[-1]) for line in log)
