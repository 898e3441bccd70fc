"""What it costs to start a job: under each engine, and as the ranks grow in number."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import BenchmarkError, jobs, rounds
from benchmarks.libraries import Library
from benchmarks.results import Result, Row, Verdict

if TYPE_CHECKING:
    from benchmarks.suites import Options

_BARRIER = "import ringway; ringway.init().barrier()"
_COUNTS = (8, 32, 128)
_SLACK = 1.5  # caches and the kernel's scheduler make a crowded start a little slower

# Sockets are counted after traffic between all pairs, and before any rank leaves.
_COUNT_SOCKETS = """\
import numpy, pathlib, ringway
world = ringway.init()
world.alltoall(numpy.zeros((world.size, 1)))
print(sum(one.is_socket() for one in pathlib.Path("/proc/self/fd").iterdir()))
world.barrier()
"""


def engines(options: "Options") -> Result:
    own = options.ours[0]
    with ExitStack() as stack:
        players = [replace(own, name="local")]
        for name, cluster in _clusters(stack).items():
            launcher = [*cluster.enter, *own.launcher[:-1], f"--engine={name}", "--nodes=2", "--"]
            players.append(replace(own, name=name, launcher=launcher, env=own.env | cluster.env))
        row = Row("2 ranks", {library.name: [] for library in players})
        for _, library in rounds.alternate(players, options.rounds or 5):
            row.values[library.name].append(jobs.time_whole_job(library, 2, _BARRIER))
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


def many_ranks(options: "Options") -> Result:
    """On two cores each rank costs its share of the time, and should cost no more sockets."""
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
        if not processes.finish(jobs.PATIENCE):
            raise processes.failure("failed to count its sockets")
        return max(int(line.split()[-1]) for line in log)
