"""Runs a sweep on new ranks."""

import sys
import tempfile
from pathlib import Path

import msgspec
import psutil

from ringway.bench.results import Result
from ringway.bench.sweep import Sweep
from ringway.launch import Outcome, run_job
from ringway.units import GiB


def run_sweep(sweep: Sweep) -> tuple[Outcome, list[Result]]:
    """Return how the job ended and, if it succeeded, its results. Raises what `run_job` does."""
    needed, available = sweep.memory_needed(), psutil.virtual_memory().available
    if needed > available:
        raise ValueError(
            f"the largest size needs about {needed / GiB:,.1f} GiB on {sweep.ranks} ranks,"
            f" and {available / GiB:,.1f} GiB are free; choose smaller sizes"
        )
    with tempfile.TemporaryDirectory(prefix="ringway-bench-") as folder:
        results_file = Path(folder, "results.json")
        arguments = [msgspec.json.encode(sweep).decode(), str(results_file)]
        # -P keeps the user's files, such as a random.py in this folder, out of the imports.
        command = [sys.executable, "-P", "-m", "ringway.bench.measure", *arguments]
        outcome = run_job(command, sweep.ranks, stdin=False)
        if outcome.exit_code != 0:
            return outcome, []
        return outcome, msgspec.json.decode(results_file.read_bytes(), type=list[Result])
