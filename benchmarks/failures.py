"""Times the recovery from a rank's death, and `agree` while no rank dies."""

import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import BenchmarkError, jobs, rounds
from benchmarks.libraries import RANKS, Library
from benchmarks.options import Options
from benchmarks.results import Result, Row, Verdict
from benchmarks.worker.protocol import Turn
from tests.support import hosts

_SIZE = 4


def recovery(options: Options) -> Result:
    ours = [
        replace(own, launcher=[*own.launcher[:-1], "--survive", "--restarts=1", "--"])
        for own in options.ours
    ]
    with ExitStack() as stack:
        rivals = [_torchrun(peer, stack) for peer in options.peers if peer.adapter == "gloo"]
        row = Row(f"{_SIZE} ranks", {library.name: [] for library in ours + rivals})
        for number, library in rounds.alternate(ours + rivals, options.rounds or 5):
            row.values[library.name].append(_recovery_seconds(library, victim=number % _SIZE))
    times = {own.name: 1e3 * row.median(own.name) for own in ours}
    verdicts = [Verdict(name, "ms", x, "under 100", x < 100) for name, x in times.items()]
    title = "From kill -9 to the next finished allreduce, against Gloo under torchrun"
    return Result(title, "ms", [row], list(times), [rival.name for rival in rivals], verdicts)


def _torchrun(gloo: Library, stack: ExitStack) -> Library:
    """Put torchrun on a test host with only loopback, because it listens on every interface."""
    if reason := hosts.why_unavailable():
        raise BenchmarkError(reason)
    host = stack.enter_context(hosts.Cluster()).host("node")
    launcher = [*host.enter, sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}", "--no-python"]
    return replace(gloo, name="torchrun", launcher=launcher)


def _recovery_seconds(library: Library, victim: int) -> float:
    """Kill a rank, and time until the last one has a new result. torchrun restarts them all."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        before, after = folder / "before", folder / "after"
        before.touch()
        arguments = ["-m", "benchmarks.worker.survivor", library.adapter, str(folder)]
        processes = jobs.Processes(library, _SIZE, arguments, folder / "log")
        stack.callback(processes.finish, 0)

        deadline = time.monotonic() + jobs.TIMEOUT
        while len(pids := sorted(_reports(before))) < _SIZE:
            if processes.any_ended() or time.monotonic() > deadline:
                raise processes.failure("did not start")
            time.sleep(0.1)
        killed = time.monotonic()
        os.kill(pids[victim], signal.SIGKILL)
        if not processes.finish(jobs.TIMEOUT):
            raise processes.failure("did not recover")
        return max(_reports(after).values()) - killed


def _reports(file: Path) -> dict[int, float]:
    return {int(pid): float(at) for pid, at in map(str.split, file.read_text().splitlines())}


def agree(options: Options) -> Result:
    own = options.ours[0]
    cases = {"agree": Turn("agree", 0), "allreduce of 8 B": Turn("allreduce", 8)}
    rows, verdicts = [], []
    for ranks, turn_seconds in ((2, 0.002), (_SIZE, 0.02)):
        row = Row(f"{ranks} ranks", {name: [] for name in cases})
        with jobs.running(own, ranks) as job:
            turns = {
                name: rounds.fill_turn(job, case, turn_seconds) for name, case in cases.items()
            }
            for _, name in rounds.alternate(list(turns), options.rounds or 11):
                row.values[name].append(job.take(turns[name]).value)
        cost = 1 / row.ratio("agree", ["allreduce of 8 B"])
        rows.append(row)
        verdicts.append(
            Verdict(own.name, f"allreduces ({row.label})", cost, "at most 3", cost <= 3)
        )
    return Result("agree without failures, against a small allreduce", "µs", rows, [], [], verdicts)
